//! Each family's plan: all that is known of how its layers are cut.

use shardwise_dtensor::{Placement, Shard};
use shardwise_parallel::{
    ColwiseParallel, ExpertParallel, ExpertTensorParallel, Plan, PrepareModuleInput,
    PrepareModuleOutput, RowwiseParallel, Site, Style,
};
use shardwise_tensor::Result;

use crate::config::Mixture;
use crate::{Architecture, Config};

/// The plan over one or two `axes`, given with their sizes.
pub(crate) fn tensor_parallel(config: &Config, axes: &[(&str, usize)], by_sequence: bool) -> Plan {
    // Norms and residual sums follow what the layers before them give, so they need no style.
    let between = if by_sequence { Placement::shard(1) } else { Placement::Replicate };
    let plan = match config.architecture {
        Architecture::Gpt2 => gpt2(config, between),
        _ => llama(config, axes, between),
    };
    plan.with("lm_head", ColwiseParallel::new())
}

/// The key that matches each layer.
pub(crate) fn layers(config: &Config) -> &'static str {
    match config.architecture {
        Architecture::Gpt2 => "transformer.h.*",
        _ => "model.layers.*",
    }
}

pub(crate) fn expert_parallel(mixture: &Mixture) -> Plan {
    Plan::new().with(format!("model.layers.*.{}.experts", mixture.module), ExpertParallel::new())
}

fn llama(config: &Config, axes: &[(&str, usize)], between: Placement) -> Plan {
    let gathered = || PrepareModuleInput::new([Some(Placement::Replicate)]);
    let rowwise = || RowwiseParallel::new().output(between.clone());
    let mixture = config.mixture.as_ref();
    let mut layer = Plan::new()
        .with("self_attn", gathered())
        .with_plan("self_attn", &attention(config, axes, &between))
        .with(mixture.map_or("mlp", |mixture| mixture.module), gathered());
    if mixture.is_none_or(|mixture| mixture.layers.contains(&false)) {
        layer = layer
            .with("mlp.gate_proj", ColwiseParallel::new())
            .with("mlp.up_proj", ColwiseParallel::new())
            .with("mlp.down_proj", rowwise());
    }
    if let Some(Mixture { module, .. }) = mixture {
        layer = layer
            .with(format!("{module}.experts"), ExpertTensorParallel::new().output(between.clone()));
    }
    Plan::new().with("model.embed_tokens", rowwise()).with_plan("model.layers.*", &layer)
}

/// Cuts so that every rank makes the kv heads of its own heads, and attention moves nothing.
fn attention(config: &Config, axes: &[(&str, usize)], between: &Placement) -> Plan {
    let Config { heads, kv_heads, head_width, .. } = *config;
    let (ranks, group) = (axes.iter().map(|axis| axis.1).product::<usize>(), heads / kv_heads);
    let kv = ColwiseParallel::new().unit(head_width);
    let keys_and_values =
        |kv: ColwiseParallel| Plan::new().with("k_proj", kv.clone()).with("v_proj", kv);
    let queries = |plan: Plan, unit| {
        plan.with("q_proj", ColwiseParallel::new().unit(unit))
            .with("o_proj", RowwiseParallel::new().unit(unit).output(between.clone()))
    };
    match *axes {
        // With one head to a kv head there is nothing to share, and the ranks left over sit out.
        _ if ranks <= kv_heads || group == 1 => queries(keys_and_values(kv), group * head_width),
        [(first, size), (second, _)] if size <= kv_heads => {
            let axes = [first, second].map(str::to_owned);
            let by = |dim| WithinGroups { axes: axes.clone(), dim, kv_heads, group, head_width };
            keys_and_values(kv.axes([first]))
                .with("q_proj", by(0))
                .with("o_proj", by(1))
                .with("o_proj", PrepareModuleOutput::new([Some(between.clone())]))
        }
        _ => queries(Plan::new(), head_width),
    }
}

/// Cuts the heads along `dim` of a weight by whole kv groups on one axis, and each group by heads
/// on a second.
#[derive(Debug)]
struct WithinGroups {
    axes: [String; 2],
    dim: isize,
    kv_heads: usize,
    group: usize,
    head_width: usize,
}

impl Style for WithinGroups {
    fn apply(&self, site: &mut Site) -> Result<()> {
        let across = Shard::new(self.dim).unit(self.group * self.head_width);
        let within = Shard::new(self.dim).groups(self.kv_heads).unit(self.head_width);
        // A bias has only the outputs' dim.
        let bias = site.param("bias").ok().filter(|_| self.dim == 0);
        for param in [site.param("weight")?].into_iter().chain(bias) {
            site.place_on(
                &param,
                self.axes.iter().zip([across.clone().into(), within.clone().into()]),
            );
        }
        Ok(())
    }
}

fn gpt2(config: &Config, between: Placement) -> Plan {
    let rowwise = || RowwiseParallel::new().output(between.clone());
    let block = Plan::new()
        .with("attn.c_attn", ColwiseParallel::new().groups(3).unit(config.head_width))
        .with("attn.c_proj", rowwise().unit(config.head_width))
        .with("mlp.c_fc", ColwiseParallel::new())
        .with("mlp.c_proj", rowwise());
    // The two embeddings are added while pending, so one collective serves both.
    Plan::new()
        .with("transformer.w*e", RowwiseParallel::new().output(Placement::SUM))
        .with("transformer.h.0", PrepareModuleInput::new([Some(between.clone())]))
        .with_plan("transformer.h.*", &block)
}
