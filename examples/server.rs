//! A server that keeps a sharded model alive, and answers requests from a channel:
//! `cargo run --example server`.
//!
//! Its ranks are threads of this process. Between requests they wait on channels and not in a
//! collective, so the job's timeout does not limit how long the server may be idle.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use shardwise::prelude::*;
use shardwise::{ensure, usage};

const VOCABULARY: usize = 101;
const WIDTH: usize = 16;
const CLASSES: usize = 5;
const MAX_TOKENS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Module)]
struct Classifier {
    tokens: Embedding,
    up: Linear,
    head: Linear,
    #[module(skip)]
    mesh: DeviceMesh,
}

impl Classifier {
    fn load(world: &World) -> Result<Self> {
        let mesh = DeviceMesh::new(world, [("tp", world.size())])?;
        let weights = Weights::random(&mesh, 0);
        let mut model = Self {
            tokens: Embedding::new(weights.at("tokens"), VOCABULARY, WIDTH)?,
            up: Linear::new(weights.at("up"), WIDTH, 4 * WIDTH)?,
            head: Linear::new(weights.at("head"), 4 * WIDTH, CLASSES)?,
            mesh: mesh.clone(),
        };
        let plan = Plan::new()
            .with("tokens", RowwiseParallel::new())
            .with("up", ColwiseParallel::new())
            .with("head", RowwiseParallel::new());
        parallelize_module(&mut model, &mesh, &plan)?;
        model.materialize()?;
        Ok(model)
    }

    /// The probability of each class. All ranks must call it with the same ids.
    fn classify(&self, ids: &[u32]) -> Result<Vec<f32>> {
        let ids = DTensor::from_vec(ids.to_vec(), [ids.len()], &self.mesh, Placement::Replicate)?;
        no_grad(|| {
            let features = self.up.forward(&self.tokens.forward(&ids)?)?.gelu()?;
            self.head.forward(&features)?.mean(0)?.softmax(0)?.to_vec()
        })
    }
}

/// An error within the model may reach only some ranks, and leave them out of step. So whatever a
/// client can get wrong is refused here, before any rank computes.
fn check(ids: &[u32]) -> Result<()> {
    let count = ids.len();
    ensure!((1..=MAX_TOKENS).contains(&count), "a request has 1 to {MAX_TOKENS} ids, not {count}");
    for &id in ids {
        ensure!((id as usize) < VOCABULARY, "the id {id} is not in a vocabulary of {VOCABULARY}");
    }
    Ok(())
}

struct Request {
    ids: Vec<u32>,
    reply: Sender<Result<Vec<f32>>>,
}

/// The first rank takes the requests, and passes each to the others, so that all have one order.
fn lead(
    model: &Classifier,
    requests: Receiver<Request>,
    others: Vec<Sender<Vec<u32>>>,
) -> Result<()> {
    for Request { ids, reply } in requests {
        // A client that has gone needs no answer, so a reply that can't be sent is no error.
        if let Err(refusal) = check(&ids) {
            reply.send(Err(refusal)).ok();
            continue;
        }
        // If a rank has gone, the model's first collective says why.
        others.iter().for_each(|rank| drop(rank.send(ids.clone())));
        let answer = model.classify(&ids);
        reply.send(answer.clone()).ok();
        answer?;
    }
    Ok(())
}

fn follow(model: &Classifier, requests: Receiver<Vec<u32>>) -> Result<()> {
    requests.iter().try_for_each(|ids| model.classify(&ids).map(drop))
}

/// Runs one rank on a thread of its own. If it fails, the others are told why.
fn spawn_rank(
    world: World,
    serve: impl FnOnce(&Classifier) -> Result<()> + Send + 'static,
) -> JoinHandle<Result<()>> {
    thread::spawn(move || {
        let served = Classifier::load(&world).and_then(|model| serve(&model));
        served.inspect_err(|error| world.abort_handle().abort(error.to_string()))?;
        world.shutdown()
    })
}

struct Server {
    requests: Sender<Request>,
    ranks: Vec<JoinHandle<Result<()>>>,
}

impl Server {
    fn start(ranks: usize) -> Result<Self> {
        let mut worlds = Launch::new(ranks).timeout(TIMEOUT).join()?;
        ensure!(worlds.len() == ranks, "this server's ranks are threads, so use no launcher");
        let (mut ranks, mut others) = (Vec::new(), Vec::new());
        for world in worlds.split_off(1) {
            let (sender, requests) = channel();
            others.push(sender);
            ranks.push(spawn_rank(world, |model| follow(model, requests)));
        }
        let (requests, queue) = channel();
        ranks.push(spawn_rank(worlds.remove(0), |model| lead(model, queue, others)));
        Ok(Self { requests, ranks })
    }

    /// Any number of threads may call it.
    fn classify(&self, ids: Vec<u32>) -> Result<Vec<f32>> {
        let ((reply, answer), stopped) = (channel(), || usage!("the server has stopped"));
        self.requests.send(Request { ids, reply }).map_err(|_| stopped())?;
        answer.recv().map_err(|_| stopped())?
    }

    /// Closing the channel ends the first rank's loop, which closes the others' channels.
    fn stop(self) -> Result<()> {
        drop(self.requests);
        let join = |rank: JoinHandle<_>| rank.join().unwrap_or(Err(usage!("a rank panicked")));
        let outcomes: Vec<Result<()>> = self.ranks.into_iter().map(join).collect();
        outcomes.into_iter().collect()
    }
}

fn main() -> Result<()> {
    let (server, alone) = (Server::start(3)?, Classifier::load(&World::solo())?);
    let compare = |ids: Vec<u32>, got: Vec<f32>| {
        let wanted = alone.classify(&ids)?;
        assert!((0..CLASSES).all(|class| (got[class] - wanted[class]).abs() < 1e-6));
        println!("{ids:?}: {got:.3?}");
        Result::Ok(())
    };

    thread::scope(|scope| {
        let client = |count| {
            let (server, ids) = (&server, Vec::from_iter((1..=count).map(|at| at * 19)));
            scope.spawn(move || server.classify(ids.clone()).map(|got| (ids, got)))
        };
        Vec::from_iter((1..=5).map(client)).into_iter().try_for_each(|client| {
            client.join().expect("a client panicked").and_then(|(ids, got)| compare(ids, got))
        })
    })?;

    for ids in [vec![], vec![7, 500], vec![1; 100]] {
        println!("refused: {}", server.classify(ids).expect_err("a bad request").message());
    }

    println!("idle for longer than the timeout of {TIMEOUT:?}");
    thread::sleep(TIMEOUT + Duration::from_millis(500));
    compare(vec![3, 1, 4], server.classify(vec![3, 1, 4])?)?;
    server.stop()
}
