//! The values of `--recompute`, which `train` and `estimate` share.

use shardwise::Recompute;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Recomputed {
    /// Nothing
    None,
    /// All of a layer but its products, attention and collectives
    Selective,
    /// All of a layer, which keeps only its input
    Full,
}

impl Recomputed {
    pub fn style(self) -> Option<Recompute> {
        match self {
            Self::None => None,
            Self::Selective => Some(Recompute::selective()),
            Self::Full => Some(Recompute::new()),
        }
    }
}
