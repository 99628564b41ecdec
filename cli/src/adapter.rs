//! The options that give `train` an adapter.

use std::path::PathBuf;

use shardwise::Result;
use shardwise::models::Adapter;

#[derive(clap::Args)]
#[command(next_help_heading = "LoRA, which trains only an adapter")]
#[command(group = clap::ArgGroup::new("adapted").multiple(true))]
pub struct Lora {
    /// Start an adapter of this rank [default: 8, if another option starts one]
    #[arg(long, value_name = "N", group = "adapted")]
    lora_rank: Option<usize>,
    /// What it adds is scaled by this over the rank [default: twice the rank]
    #[arg(long, value_name = "X", group = "adapted")]
    lora_alpha: Option<f64>,
    /// The linear layers that it is on, such as q_proj,v_proj [default: all but the head]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', group = "adapted")]
    lora_targets: Option<Vec<String>>,
    /// Go on training the adapter that peft or an export saved in this folder
    #[arg(long, value_name = "DIR", group = "adapted", conflicts_with_all = ["lora_rank", "lora_alpha", "lora_targets"])]
    adapter: Option<PathBuf>,
    /// Export a whole model with the adapter added in, rather than the adapter
    #[arg(long, requires = "adapted")]
    pub merge: bool,
}

impl Lora {
    pub fn adapter(&self, seed: u64) -> Result<Option<Adapter>> {
        let Self { lora_rank, lora_alpha, lora_targets, adapter, .. } = self;
        if lora_rank.is_none() && lora_alpha.is_none() && lora_targets.is_none() {
            return adapter.as_ref().map(Adapter::open).transpose();
        }
        let adapter = lora_alpha
            .iter()
            .copied()
            .fold(Adapter::new(lora_rank.unwrap_or(8)).seed(seed), Adapter::alpha);
        let names = lora_targets.iter().filter(|names| *names != &["all-linear"]);
        Ok(Some(
            names.fold(adapter, |adapter, names| {
                adapter.targets(names.iter().map(|name| name.trim()))
            }),
        ))
    }
}
