//! The rates of a cluster, and how long one kernel call or one collective takes there.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use serde::Serialize;
use shardwise_tensor::seam::meter::Load;
use shardwise_tensor::{DType, Error, Result, ensure, usage};

/// The share of a bandwidth that kernels and collectives reach.
const OF_BANDWIDTH: f64 = 0.85;
/// The share of a card's dense peak that products sustain through a step, under its power limit and
/// beside the kernels of collectives.
const OF_PEAK: f64 = 0.5;
/// Attention's rate, as a share of that of products.
const OF_PRODUCTS: f64 = 0.5;
/// The time between two kernels.
const LAUNCH_S: f64 = 2e-6;

/// From the data sheets of the SXM cards: dense TFLOP/s in half precision, f32 and f64, and GB/s of memory, of
/// NVLink in one direction, and of the usual network card.
const NAMED: [(&str, [f64; 6]); 4] = [
    ("a100", [312.0, 19.5, 19.5, 2039.0, 300.0, 25.0]),
    ("h100", [989.0, 67.0, 67.0, 3350.0, 450.0, 50.0]),
    ("h200", [989.0, 67.0, 67.0, 4800.0, 450.0, 50.0]),
    ("b200", [2250.0, 75.0, 37.0, 8000.0, 900.0, 50.0]),
];

/// The rates of a cluster. It parses from `a100`, `h100`, `h200` or `b200`, for hosts of eight such
/// cards, and is `h100` by default.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Hardware {
    /// What one rank sustains in half-precision products.
    pub flops_per_s: f64,
    /// The same in f32.
    pub f32_flops_per_s: f64,
    /// The same in f64.
    pub f64_flops_per_s: f64,
    /// The bandwidth of a rank's own memory.
    pub memory_bytes_per_s: f64,
    /// Consecutive ranks fill a host.
    pub ranks_per_host: usize,
    /// What a rank can receive from others of its host.
    pub host_bytes_per_s: f64,
    /// What a rank's own network card can receive.
    pub network_bytes_per_s: f64,
    /// A collective of `n` ranks waits ⌈log₂ n⌉ times this long.
    pub latency_s: f64,
}

/// How a group lies on the hosts.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    /// Its members.
    pub ranks: usize,
    /// The fewest that any of its hosts has.
    pub per_host: usize,
}

impl Hardware {
    fn of([half, f32, f64, memory, host, network]: [f64; 6]) -> Self {
        let sustained = |peak: f64| (OF_PEAK * peak).round() * 1e12;
        Self {
            flops_per_s: sustained(half),
            f32_flops_per_s: sustained(f32),
            f64_flops_per_s: sustained(f64),
            memory_bytes_per_s: memory * 1e9,
            ranks_per_host: 8,
            host_bytes_per_s: host * 1e9,
            network_bytes_per_s: network * 1e9,
            latency_s: 10e-6,
        }
    }
}

/// The times on some [`Hardware`], whose rates have been checked.
#[derive(Clone, Debug)]
pub struct Rates(Hardware);

impl Rates {
    /// Fails unless all rates are positive.
    pub fn new(hardware: &Hardware) -> Result<Self> {
        let rates = [
            hardware.flops_per_s,
            hardware.f32_flops_per_s,
            hardware.f64_flops_per_s,
            hardware.memory_bytes_per_s,
            hardware.host_bytes_per_s,
            hardware.network_bytes_per_s,
        ];
        ensure!(
            rates.iter().all(|rate| *rate > 0.0 && rate.is_finite())
                && (0.0..f64::INFINITY).contains(&hardware.latency_s)
                && hardware.ranks_per_host > 0,
            "the hardware's rates must be positive, unlike: {hardware}"
        );
        Ok(Self(hardware.clone()))
    }

    /// The seconds of so many floating-point operations of products.
    pub fn arithmetic(&self, flops: f64, dtype: DType) -> f64 {
        flops
            / match dtype {
                DType::BF16 | DType::F16 => self.0.flops_per_s,
                DType::F64 => self.0.f64_flops_per_s,
                _ => self.0.f32_flops_per_s,
            }
    }

    /// The seconds that it takes to read or write so many bytes.
    pub fn memory(&self, bytes: f64) -> f64 {
        bytes / (OF_BANDWIDTH * self.0.memory_bytes_per_s)
    }

    /// The seconds of a gather or a reduction in which a rank receives `bytes`. Its rings leave a host by
    /// the cards of all the members there.
    pub fn ring(&self, bytes: f64, spread: Spread) -> f64 {
        self.collective(bytes, bytes / spread.per_host as f64, spread)
    }

    /// The seconds of a collective in which each pair has its own message.
    pub(crate) fn exchange(&self, bytes: f64, spread @ Spread { ranks, per_host }: Spread) -> f64 {
        self.collective(bytes, bytes * (ranks - per_host) as f64 / (ranks - 1) as f64, spread)
    }

    /// A kernel waits on arithmetic or on memory. Attention skips all but the share `unmasked`.
    pub(crate) fn kernel(&self, load: &Load, unmasked: f64) -> f64 {
        let flops =
            load.flops as f64 * if load.is_attention { unmasked / OF_PRODUCTS } else { 1.0 };
        LAUNCH_S + self.arithmetic(flops, load.dtype).max(self.memory(load.bytes))
    }

    pub(crate) fn spread(&self, ranks: &[usize]) -> Spread {
        let hosts =
            ranks.iter().map(|rank| rank / self.0.ranks_per_host).sorted().dedup_with_count();
        Spread { ranks: ranks.len(), per_host: hosts.map(|(count, _)| count).min().unwrap_or(1) }
    }

    fn collective(&self, bytes: f64, by_each_card: f64, Spread { ranks, per_host }: Spread) -> f64 {
        let network =
            if per_host < ranks { by_each_card / self.0.network_bytes_per_s } else { 0.0 };
        let hops = (ranks as f64).log2().ceil();
        hops * self.0.latency_s + network.max(bytes / self.0.host_bytes_per_s) / OF_BANDWIDTH
    }
}

impl Default for Hardware {
    fn default() -> Self {
        Self::of(NAMED[1].1)
    }
}

impl FromStr for Hardware {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = NAMED.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        known.map(|(_, rates)| Self::of(*rates)).ok_or_else(|| {
            usage!(
                "the hardware is one of {}, not {text:?}",
                NAMED.iter().map(|it| it.0).join(", ")
            )
        })
    }
}

impl fmt::Display for Hardware {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} TFLOP/s in half precision and {} in f32, {} GB/s of memory, {} GB/s within a host of {}, \
             {} GB/s of network a rank, {} µs a hop",
            self.flops_per_s / 1e12,
            self.f32_flops_per_s / 1e12,
            self.memory_bytes_per_s / 1e9,
            self.host_bytes_per_s / 1e9,
            self.ranks_per_host,
            self.network_bytes_per_s / 1e9,
            (self.latency_s * 1e9).round() / 1e3
        )
    }
}
