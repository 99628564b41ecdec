//! The options that make a `Parallelism`, which `train`, `estimate` and `generate` share.

use clap::ValueEnum;
use itertools::Itertools;
use shardwise::models::{Choice, Parallelism};
use shardwise::{DType, Pipeline, PipelineSchedule, Recompute};

/// How layers are dealt out along `pp`.
#[derive(Clone, Default, clap::Args)]
pub struct Stages {
    /// The schedule on a pp axis: gpipe, 1f1b or interleaved [default: 1f1b]
    #[arg(long, value_name = "SCHEDULE")]
    pipeline: Option<PipelineSchedule>,
    /// The stages of each rank, when they are interleaved [default: 2]
    #[arg(long, value_name = "N")]
    stages_per_rank: Option<usize>,
    /// The layers of each stage, such as 9,10,10,7 [default: balanced by cost]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    stage_layers: Option<Vec<usize>>,
}

impl Stages {
    pub fn pipeline(&self) -> Pipeline {
        let pipeline = Pipeline::new().schedule(self.pipeline.unwrap_or_default());
        let pipeline = self.stages_per_rank.into_iter().fold(pipeline, Pipeline::stages_per_rank);
        self.stage_layers.clone().into_iter().fold(pipeline, Pipeline::sizes)
    }
}

/// How a training step is computed.
#[derive(Clone, clap::Args)]
pub struct Step {
    /// Compute in this dtype, such as bf16, while weights and gradients keep theirs
    #[arg(long, value_name = "DTYPE")]
    pub compute_dtype: Option<DType>,
    /// Sum half precision over ranks as it is: half the bytes, but more rounding
    #[arg(long)]
    narrow_wire: bool,
    /// What backward computes again, so that forward need not keep it [default: none]
    #[arg(long, value_enum)]
    recompute: Option<Recomputed>,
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

impl Recomputed {
    fn style(self) -> Option<Recompute> {
        match self {
            Self::None => None,
            Self::Selective => Some(Recompute::selective()),
            Self::Full => Some(Recompute::new()),
        }
    }
}

impl Step {
    /// The first option that was given and that a wide search would choose.
    pub fn searched_flag(&self) -> Option<String> {
        Self { compute_dtype: None, narrow_wire: false, ..self.clone() }.flags().into_iter().next()
    }

    /// These options with those that a search chose, for a mesh that perhaps `has_stages`.
    pub fn with(&self, choice: &Choice, has_stages: bool) -> Self {
        Self {
            recompute: Recomputed::value_variants()
                .iter()
                .copied()
                .find(|it| it.style() == choice.recompute),
            micro_batches: Some(choice.micro_batches),
            reduce_once: choice.reduce_once,
            stages: Stages { pipeline: has_stages.then_some(choice.schedule), ..Stages::default() },
            ..*self
        }
    }

    /// The arguments that give these options.
    pub fn flags(&self) -> Vec<String> {
        let Stages { pipeline, stages_per_rank, stage_layers } = &self.stages;
        let values = [
            ("--compute-dtype", self.compute_dtype.map(|it| it.to_string())),
            (
                "--recompute",
                self.recompute
                    .and_then(|it| it.to_possible_value())
                    .map(|it| it.get_name().to_owned()),
            ),
            ("--micro-batches", self.micro_batches.map(|it| it.to_string())),
            ("--pipeline", pipeline.map(|it| it.to_string())),
            ("--stages-per-rank", stages_per_rank.map(|it| it.to_string())),
            ("--stage-layers", stage_layers.as_ref().map(|it| it.iter().join(","))),
        ];
        let switches = [("--reduce-once", self.reduce_once), ("--narrow-wire", self.narrow_wire)];
        let values = values.into_iter().filter_map(|(flag, value)| Some([flag.to_owned(), value?]));
        values
            .flatten()
            .chain(switches.into_iter().filter(|it| it.1).map(|it| it.0.to_owned()))
            .collect()
    }

    /// `base` with these options.
    pub fn applied_to(&self, base: Parallelism) -> Parallelism {
        let pipeline = self.stages.pipeline().reduce_once(self.reduce_once);
        let pipeline = self.micro_batches.into_iter().fold(pipeline, Pipeline::micro_batches);
        let recompute = self.recompute.and_then(Recomputed::style);
        let base = base.narrow_wire(self.narrow_wire).recompute(recompute).pipeline(pipeline);
        self.compute_dtype.into_iter().fold(base, Parallelism::compute_dtype)
    }
}
