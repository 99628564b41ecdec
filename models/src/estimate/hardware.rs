//! A model of how long a step takes. It is there to compare meshes, and is no measurement.

use std::fmt;

use serde::Serialize;
use shardwise_mesh::{CollectiveEvent, Log};
use shardwise_tensor::{Result, ensure};

/// The rates of a cluster. By default they are round figures for hosts of eight recent GPUs.
///
/// A step takes its FLOPs at the rank's rate, or one read of the rank's weights if that is longer,
/// and then each collective's latencies and bytes. Nothing overlaps.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Hardware {
    /// What one rank sustains.
    pub flops_per_s: f64,
    /// How fast a rank reads its own memory.
    pub memory_bytes_per_s: f64,
    /// Consecutive ranks fill a host.
    pub ranks_per_host: usize,
    /// What a rank receives in a group that lies within one host.
    pub host_bytes_per_s: f64,
    /// What a rank receives in any other group.
    pub network_bytes_per_s: f64,
    /// A collective of `n` ranks waits ⌈log₂ n⌉ times this long.
    pub latency_s: f64,
}

impl Default for Hardware {
    fn default() -> Self {
        Self {
            flops_per_s: 400e12,
            memory_bytes_per_s: 2500e9,
            ranks_per_host: 8,
            host_bytes_per_s: 300e9,
            network_bytes_per_s: 40e9,
            latency_s: 10e-6,
        }
    }
}

impl Hardware {
    pub(super) fn check(&self) -> Result<()> {
        let rates = [
            self.flops_per_s,
            self.memory_bytes_per_s,
            self.host_bytes_per_s,
            self.network_bytes_per_s,
        ];
        ensure!(
            rates.iter().all(|rate| *rate > 0.0 && rate.is_finite())
                && (0.0..f64::INFINITY).contains(&self.latency_s)
                && self.ranks_per_host > 0,
            "the hardware's rates must be positive, unlike: {self}"
        );
        Ok(())
    }

    pub(super) fn seconds(&self, log: &Log, weight_bytes: usize) -> f64 {
        let compute =
            log.operators().map(|event| event.flops as f64).sum::<f64>() / self.flops_per_s;
        let reading = weight_bytes as f64 / self.memory_bytes_per_s;
        compute.max(reading) + log.collectives().map(|event| self.travel(event)).sum::<f64>()
    }

    fn travel(&self, event: &CollectiveEvent) -> f64 {
        let host = |rank: &usize| rank / self.ranks_per_host;
        let is_within_host = event.ranks.iter().all(|rank| host(rank) == host(&event.ranks[0]));
        let rate = if is_within_host { self.host_bytes_per_s } else { self.network_bytes_per_s };
        (event.ranks.len() as f64).log2().ceil() * self.latency_s + event.bytes as f64 / rate
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} TFLOP/s and {} GB/s of memory a rank, {} GB/s within a host of {}, {} GB/s between \
             hosts, {} µs a hop",
            self.flops_per_s / 1e12,
            self.memory_bytes_per_s / 1e9,
            self.host_bytes_per_s / 1e9,
            self.ranks_per_host,
            self.network_bytes_per_s / 1e9,
            (self.latency_s * 1e9).round() / 1e3
        )
    }
}
