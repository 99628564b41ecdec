//! The whole weights of a sharded unit: absent, on their way, or here.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use shardwise_dtensor::{DTensor, Redistribute, Redistributing};
use shardwise_tensor::Result;
use shardwise_tensor::context::{CAUSE, Cause};
use shardwise_tensor::seam::program::not_recomputed;

use super::member::{Member, subject};
use crate::lock;

/// The stored values of a unit's members at one time. Backward gathers those that forward used,
/// even if the parameters have been updated since, as one device would have saved them.
pub(super) type Shards = Arc<[DTensor]>;

pub(super) struct Gather {
    /// Whether the weights are freed between forward and backward.
    pub reshards: bool,
    current: Mutex<Option<Shards>>,
    /// How often it has let go of those.
    forgotten: AtomicU64,
    gathered: Mutex<Option<(Shards, Progress)>>,
}

enum Progress {
    Coming(Box<Redistributing>),
    Here(Arc<[DTensor]>),
}

impl Gather {
    pub fn new(reshards: bool) -> Self {
        Self {
            reshards,
            current: Mutex::default(),
            forgotten: 0.into(),
            gathered: Mutex::default(),
        }
    }

    /// The stored values as they are now.
    pub fn shards(&self, members: &[Member]) -> Result<Shards> {
        let mut current = lock(&self.current);
        let shards = match current.take() {
            Some(shards) => shards,
            None => members.iter().map(|member| member.slot.value()).try_collect()?,
        };
        Ok(current.insert(shards).clone())
    }

    /// Starts to gather `shards`, unless that has been done.
    pub fn start(&self, members: &[Member], shards: &Shards) -> Result<()> {
        let progress = not_recomputed(|| self.take_or_start(members, shards))?;
        *lock(&self.gathered) = Some((shards.clone(), progress));
        Ok(())
    }

    /// `shards`, gathered.
    pub fn wait(&self, members: &[Member], shards: &Shards) -> Result<Arc<[DTensor]>> {
        let weights = match self.take_or_start(members, shards)? {
            Progress::Coming(handle) => handle.wait()?.into(),
            Progress::Here(weights) => weights,
        };
        *lock(&self.gathered) = Some((shards.clone(), Progress::Here(weights.clone())));
        Ok(weights)
    }

    /// Frees the gathered weights.
    pub fn release(&self) {
        lock(&self.gathered).take();
    }

    /// Lets go of the stored values too, which can then be updated in place.
    pub fn forget(&self) {
        self.release();
        lock(&self.current).take();
        self.forgotten.fetch_add(1, Relaxed);
    }

    /// A number for the stored values that it remembers, or 0. A recorded step takes them for constants.
    pub fn remembered(&self) -> u64 {
        lock(&self.current).as_ref().map_or(0, |_| 1 + self.forgotten.load(Relaxed))
    }

    fn take_or_start(&self, members: &[Member], shards: &Shards) -> Result<Progress> {
        let known = lock(&self.gathered).take().filter(|(of, _)| Arc::ptr_eq(of, shards));
        if let Some((_, progress)) = known {
            return Ok(progress);
        }
        let _labels = (subject(members), CAUSE.set(Cause::Asked));
        let mut all = Redistribute::new();
        for (member, shard) in members.iter().zip(shards.iter()) {
            let layout = member.gathered(shard.layout())?;
            all = all.with(&shard.to_dtype(member.slot.compute_dtype())?, &layout);
        }
        Ok(Progress::Coming(Box::new(all.start()?)))
    }
}
