//! Faults as functions of one rank's world, with what each rank must be told.
//!
//! A backend's test launches `scenario.ranks` ranks with `scenario.timeout()`, calls
//! [`Scenario::run`] on each, and gives how each ended to [`Scenario::check`].

use std::thread;
use std::time::Duration;

use shardwise_mesh::{DeviceMesh, ReduceOp, World};
use shardwise_tensor::context;
use shardwise_tensor::{DType, Error, ErrorKind, Result, Tensor};

/// The timeout of the scenarios that only a timeout can find.
const SHORT_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Scenario {
    pub name: &'static str,
    pub ranks: usize,
    body: fn(&World) -> Result<()>,
    /// The rank that leaves or freezes, and so need not be told.
    pub culprit: Option<usize>,
    pub kind: ErrorKind,
    /// What every other rank's error says.
    pub says: &'static [&'static str],
}

impl Scenario {
    /// Far longer than any test where the fault must be found without it. Were it reached, the
    /// error would be of the wrong kind.
    pub fn timeout(&self) -> Duration {
        if self.kind == ErrorKind::Timeout { SHORT_TIMEOUT } else { Duration::from_secs(120) }
    }

    /// One rank's part, up to the point where it would read a result.
    pub fn run(&self, world: &World) -> Result<()> {
        (self.body)(world).and_then(|()| world.synchronize())
    }

    pub fn check(&self, rank: usize, outcome: &Result<()>) {
        self.check_words(rank, outcome, self.says);
    }

    /// [`check`](Self::check) for a run that made other collectives first.
    #[cfg(feature = "cuda")]
    pub fn check_but_for_numbers(&self, rank: usize, outcome: &Result<()>) {
        let unnumbered = self.says.iter().filter_map(|words| words.split(" collective ").next());
        self.check_words(rank, outcome, &Vec::from_iter(unnumbered));
    }

    fn check_words(&self, rank: usize, outcome: &Result<()>, says: &[&str]) {
        if self.culprit == Some(rank) {
            return;
        }
        let Err(error) = outcome else { panic!("{}: rank {rank} noticed nothing", self.name) };
        let told = says.iter().all(|words| error.message().contains(words));
        assert!(told && error.kind() == self.kind, "{}: rank {rank} got {error:?}", self.name);
    }
}

const fn mismatch(
    name: &'static str,
    ranks: usize,
    says: &'static [&'static str],
    body: fn(&World) -> Result<()>,
) -> Scenario {
    Scenario { name, ranks, body, culprit: None, kind: ErrorKind::Mismatch, says }
}

/// The last rank is the culprit.
const fn departure(
    name: &'static str,
    ranks: usize,
    says: &'static [&'static str],
    body: fn(&World) -> Result<()>,
) -> Scenario {
    Scenario { name, ranks, body, culprit: Some(ranks - 1), kind: ErrorKind::PeerFailed, says }
}

pub const SCENARIOS: &[Scenario] = &[
    mismatch(
        "dtype",
        2,
        &["rank 0: all_reduce(sum) f16[1]", "rank 1: all_reduce(sum) bf16[1]"],
        |world| {
            let x = Tensor::full(&[1], 1, [DType::F16, DType::BF16][world.rank()], world.device())?;
            world.all().all_reduce(&x, ReduceOp::Sum)?.wait().map(drop)
        },
    ),
    mismatch("shape", 2, &["f32[2, 3]", "f32[3, 2]"], |world| {
        sum(world, &[0, 1], &[[2, 3], [3, 2]][world.rank()])
    }),
    mismatch("reduction", 2, &["all_reduce(sum)", "all_reduce(max)"], |world| {
        let op = [ReduceOp::Sum, ReduceOp::Max][world.rank()];
        world.all().all_reduce(&ones(world, &[4])?, op)?.wait().map(drop)
    }),
    mismatch("length", 2, &["f32[4]", "f32[2]"], |world| {
        sum(world, &[0, 1], &[[4, 2][world.rank()]])
    }),
    mismatch("kind", 2, &["rank 0: all_reduce(sum)", "rank 1: broadcast(root 0)"], |world| {
        match world.rank() {
            0 => sum(world, &[0, 1], &[2]),
            _ => world.all().broadcast(&ones(world, &[2])?, 0)?.wait().map(drop),
        }
    }),
    mismatch(
        "order",
        2,
        &["rank 0: all_gather f32[2] for a", "rank 1: all_gather f32[2] for b"],
        |world| {
            for name in [["a", "b"], ["b", "a"]][world.rank()] {
                let _subject = context::subject(name);
                world.all().all_gather(&ones(world, &[2])?)?.wait()?;
            }
            Ok(())
        },
    ),
    mismatch("root", 3, &["ranks 0, 1: broadcast(root 0)", "broadcast(root 1)"], |world| {
        world.all().broadcast(&ones(world, &[2])?, world.rank() / 2)?.wait().map(drop)
    }),
    mismatch("counts", 2, &["counts [1, 2]", "counts [2, 1]"], |world| {
        let counts = [[1, 2], [2, 1]][world.rank()];
        world.all().all_gather_uneven(&ones(world, &[1])?, &counts)?.wait().map(drop)
    }),
    mismatch("splits", 2, &["send [1, 2]", "receive [3, 1]"], |world| {
        let (send, receive) = [([1, 2], [1, 2]), ([2, 1], [3, 1])][world.rank()];
        world.all().all_to_all_uneven(&ones(world, &[3])?, &send, &receive)?.wait().map(drop)
    }),
    mismatch(
        "peers",
        2,
        &["permute(to 1, from nobody)", "permute(to nobody, from nobody)"],
        |world| {
            let to = (world.rank() == 0).then_some(1);
            world.all().permute(&ones(world, &[2])?, to, None, &[2])?.wait().map(drop)
        },
    ),
    mismatch(
        "message",
        2,
        &["message 1 from rank 0 to rank 1", "send f32[2]", "recv f32[3]"],
        |world| match world.rank() {
            0 => world.all().send(&ones(world, &[2])?, 1)?.wait(),
            _ => world.all().recv(&[3], DType::F32, 0)?.wait().map(drop),
        },
    ),
    mismatch(
        "skipped",
        2,
        &["disagree on collective 3", "first differed at collective 2"],
        |world| {
            let (group, x) = (world.all(), ones(world, &[2])?);
            group.all_reduce(&x, ReduceOp::Sum)?.wait()?;
            if world.rank() == 0 {
                group.all_reduce(&x, ReduceOp::Sum)?.wait()?;
            }
            group.all_reduce(&x, ReduceOp::Sum)?.wait()?;
            group.all_gather(&x)?.wait().map(drop)
        },
    ),
    mismatch(
        "bystander",
        3,
        &["rank 0: all_reduce(sum) f32[1]", "rank 1: all_reduce(sum) f32[2]"],
        |world| {
            if world.rank() < 2 {
                sum(world, &[0, 1], &[1 + world.rank()])?;
                world.synchronize()?;
            }
            sum(world, &[0, 1, 2], &[1])
        },
    ),
    mismatch("cycle", 4, &["in a cycle", "group \"dp\" [1, 3]", "group \"tp\" [0, 1]"], |world| {
        let mesh = DeviceMesh::new(world, [("dp", 2), ("tp", 2)])?;
        let order = if matches!(world.rank(), 0 | 3) { ["tp", "dp"] } else { ["dp", "tp"] };
        order.into_iter().try_for_each(|axis| mesh.group(axis)?.barrier()?.wait())
    }),
    mismatch("group", 2, &["in a cycle", "[0, 1]", "[1, 0]"], |world| {
        world.group(&[world.rank(), 1 - world.rank()])?.barrier()?.wait()
    }),
    departure(
        "lonely",
        2,
        &["rank 1 returned without joining", "rank 0: all_gather f32[2]"],
        |world| match world.rank() {
            0 => world.all().all_gather(&ones(world, &[2])?)?.wait().map(drop),
            _ => Ok(()),
        },
    ),
    departure("return", 3, &["rank 2 returned without joining collective 2"], |world| {
        sum(world, &[0, 1, 2], &[1])?;
        if world.rank() == 2 { Ok(()) } else { sum(world, &[0, 1, 2], &[1]) }
    }),
    departure("error", 3, &["rank 2 failed", "weights.bin: cut short"], |world| {
        match world.rank() {
            2 => Err(Error::io("weights.bin", "cut short")),
            _ => sum(world, &[0, 1, 2], &[1]),
        }
    }),
    departure("panic", 3, &["rank 2 panicked: a bug"], |world| {
        assert!(world.rank() != 2, "a bug");
        sum(world, &[0, 1, 2], &[1])
    }),
    departure("chain", 4, &["rank 3 failed", "weights.bin: cut short"], |world| {
        match world.rank() {
            3 => Err(Error::io("weights.bin", "cut short")),
            rank => {
                sum(world, &[rank, rank + 1], &[1])?;
                world.synchronize()?;
                if rank == 0 { Ok(()) } else { sum(world, &[rank - 1, rank], &[1]) }
            }
        }
    }),
    Scenario {
        name: "frozen",
        ranks: 3,
        culprit: Some(2),
        kind: ErrorKind::Timeout,
        says: &[
            "rank 2 never arrived at collective 2",
            "#1: barrier",
            "#2: all_reduce(sum) f32[5]",
        ],
        body: |world| {
            world.all().barrier()?.wait()?;
            if world.rank() == 2 {
                thread::sleep(4 * SHORT_TIMEOUT);
            }
            sum(world, &[0, 1, 2], &[5])
        },
    },
];

pub fn ones(world: &World, shape: &[usize]) -> Result<Tensor> {
    Tensor::full(shape, 1, DType::F32, world.device())
}

fn sum(world: &World, ranks: &[usize], shape: &[usize]) -> Result<()> {
    world.group(ranks)?.all_reduce(&ones(world, shape)?, ReduceOp::Sum)?.wait().map(drop)
}
