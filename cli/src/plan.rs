//! `shardwise plan`: the steps from one layout to another, and what they cost.

use std::fmt;

use serde::Serialize;
use shardwise::testing::check_redistribution;
use shardwise::{DType, DeviceMesh, Layout, Redistribution, ReduceOp, Result, Tensor};

use crate::global::Global;
use crate::layout::{TensorArgs, check_size};

/// Explain a redistribution, and with --run carry it out and verify it
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    tensor: TensorArgs,
    /// The placements before, such as 'S(0),P(sum)'
    #[arg(long)]
    from: String,
    /// The placements after
    #[arg(long)]
    to: String,
    /// The type of the elements
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Run it on random data, compare every rank's piece, and report what was recorded
    #[arg(long)]
    pub run: bool,
}

#[derive(Serialize)]
struct Report {
    from: String,
    to: String,
    steps: Vec<String>,
    collectives: Vec<&'static str>,
    /// What the busiest rank receives.
    bytes: usize,
    least_bytes: Option<usize>,
    verified: bool,
    #[serde(skip)]
    pictures: [String; 2],
}

pub fn run(args: Args, global: &Global) -> Result<()> {
    // Planning alone finds bad input before any rank starts.
    let planned = args.explain(&args.tensor.fake_mesh()?)?;
    if !args.run {
        return global.print(&planned);
    }
    match global.run(&args.tensor.mesh, |mesh| args.measure(mesh))? {
        Some((collectives, bytes)) => {
            global.print(&Report { collectives, bytes, verified: true, ..planned })
        }
        None => Ok(()),
    }
}

impl Args {
    fn layouts(&self, mesh: &DeviceMesh) -> Result<(Layout, Layout)> {
        let layout = |flag, text: &str| {
            let layout =
                Layout::new(&self.tensor.shape.0, mesh, text).map_err(|e| e.about(flag))?;
            check_size(&layout).map(|()| layout)
        };
        Ok((layout("--from", &self.from)?, layout("--to", &self.to)?))
    }

    fn explain(&self, mesh: &DeviceMesh) -> Result<Report> {
        let (from, to) = self.layouts(mesh)?;
        let plan = Redistribution::new(&from, &to)?;
        Ok(Report {
            from: from.to_string(),
            to: to.to_string(),
            steps: plan.to_string().lines().map(Into::into).collect(),
            collectives: plan.collectives().iter().map(|kind| kind.name()).collect(),
            bytes: plan.bytes(self.dtype),
            least_bytes: plan.least_bytes(self.dtype),
            verified: false,
            pictures: [from.picture(), to.picture()],
        })
    }

    /// The collectives that ran, and the bytes that the busiest rank received.
    fn measure(&self, mesh: &DeviceMesh) -> Result<(Vec<&'static str>, usize)> {
        let (from, to) = self.layouts(mesh)?;
        let log = check_redistribution(&from, &to, self.dtype, 0)?;
        let mine = Tensor::from_vec(vec![log.bytes() as i64], &[1])?.to_device(mesh.device())?;
        let most = mesh.world().all().all_reduce(&mine, ReduceOp::Max)?.wait()?.to_vec::<i64>()?;
        Ok((log.collectives().map(|event| event.kind.name()).collect(), most[0] as usize))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [before, after] = &self.pictures;
        writeln!(f, "from {}\n{before}\n\nto {}\n{after}\n", self.from, self.to)?;
        for (number, step) in (1..).zip(&self.steps) {
            writeln!(f, "{number}. {step}")?;
        }
        write!(f, "\nThe busiest rank receives {} bytes", self.bytes)?;
        match self.least_bytes {
            Some(least) => writeln!(f, "; it lacks {least}, so no plan needs fewer.")?,
            None => writeln!(f, ".")?,
        }
        if self.verified {
            writeln!(f, "It ran on random data, and every rank's piece is right.")?;
        }
        Ok(())
    }
}
