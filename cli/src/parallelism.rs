//! The options that make a `Parallelism`, which `train`, `estimate` and `generate` share.

use shardwise::models::Parallelism;
use shardwise::{DType, Pipeline, PipelineSchedule, Recompute};

/// How layers are dealt out along `pp`.
#[derive(clap::Args)]
pub struct Stages {
    /// The schedule on a pp axis: gpipe, 1f1b or interleaved
    #[arg(long, value_name = "SCHEDULE", default_value = "1f1b")]
    pipeline: PipelineSchedule,
    /// The stages of each rank, when they are interleaved [default: 2]
    #[arg(long, value_name = "N")]
    stages_per_rank: Option<usize>,
    /// The layers of each stage, such as 9,10,10,7 [default: balanced by cost]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    stage_layers: Option<Vec<usize>>,
}

impl Stages {
    pub fn pipeline(&self) -> Pipeline {
        let pipeline = Pipeline::new().schedule(self.pipeline);
        let pipeline = self.stages_per_rank.into_iter().fold(pipeline, Pipeline::stages_per_rank);
        self.stage_layers.clone().into_iter().fold(pipeline, Pipeline::sizes)
    }
}

/// How a training step is computed.
#[derive(clap::Args)]
pub struct Step {
    /// Compute in this dtype, such as bf16, while weights and gradients keep theirs
    #[arg(long, value_name = "DTYPE")]
    compute_dtype: Option<DType>,
    /// Sum half precision over ranks as it is: half the bytes, but more rounding
    #[arg(long)]
    narrow_wire: bool,
    /// What backward computes again, so that forward need not keep it
    #[arg(long, value_enum, default_value = "none")]
    recompute: Recomputed,
    /// The parts into which a batch is cut [default: the ranks along pp]
    #[arg(long, value_name = "N")]
    micro_batches: Option<usize>,
    /// Under fsdp, reduce gradients only after the last micro-batch: less traffic, but more memory
    #[arg(long)]
    reduce_once: bool,
    #[command(flatten)]
    stages: Stages,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Recomputed {
    /// Nothing
    None,
    /// All of a layer but its products, attention and collectives
    Selective,
    /// All of a layer, which keeps only its input
    Full,
}

impl Step {
    /// `base` with these options.
    pub fn applied_to(&self, base: Parallelism) -> Parallelism {
        let pipeline = self.stages.pipeline().reduce_once(self.reduce_once);
        let pipeline = self.micro_batches.into_iter().fold(pipeline, Pipeline::micro_batches);
        let recompute = match self.recompute {
            Recomputed::None => None,
            Recomputed::Selective => Some(Recompute::selective()),
            Recomputed::Full => Some(Recompute::new()),
        };
        let base = base.narrow_wire(self.narrow_wire).recompute(recompute).pipeline(pipeline);
        self.compute_dtype.into_iter().fold(base, Parallelism::compute_dtype)
    }
}
