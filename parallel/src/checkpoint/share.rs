//! Checking what the ranks offer for a save, and dealing out the writing.
//!
//! Each name has a rank, its owner, that hears every rank's claims to it. The leader then hears of each
//! name once. So nobody's work grows with ranks x tensors.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwise_dtensor::seam::origin_of;
use shardwise_dtensor::{DTensor, Placement};
use shardwise_mesh::seam::{Exchange, fingerprint};
use shardwise_tensor::seam::raw::checksum;
use shardwise_tensor::{DType, Result, ensure, usage};

use super::index::{self, Index, Runs, Stored};

/// What one rank has.
pub(super) struct Offer {
    pub tensors: Vec<(String, DTensor)>,
    pub values: Vec<(String, Value)>,
}

/// What a rank tells the owner of a name.
#[derive(Serialize, Deserialize)]
struct Claim {
    name: String,
    /// The rank's position in the team.
    from: usize,
    thing: Thing,
}

#[derive(Serialize, Deserialize)]
enum Thing {
    Value(Value),
    Tensor(Held),
}

#[derive(Serialize, Deserialize)]
struct Held {
    /// Its place in the rank's offer.
    at: usize,
    #[serde(with = "index::by_name")]
    dtype: DType,
    shape: Vec<usize>,
    /// `None` if the rank holds no element.
    runs: Option<Vec<Runs>>,
    /// Of the piece, if other ranks may hold it too. One copy is written, so all must be alike.
    crc32: Option<u32>,
    /// Of a tensor that is cut over the whole mesh. Pieces of different tensors must not be joined.
    origin: Option<u64>,
}

/// The positions of the ranks that hold a piece, each with its place in their offer.
type Holders = Vec<(usize, usize)>;

/// What an owner tells the leader.
#[derive(Default, Serialize, Deserialize)]
struct Report {
    values: Vec<(String, Value)>,
    /// Each with the bytes of its largest piece, and the number of that one's replicas.
    tensors: Vec<(String, Stored, usize, usize)>,
}

/// Gives the places in `offer` of the tensors whose pieces this rank is to write, and to all ranks what
/// `lead` makes of the index. That has no files yet. The team has these `ranks`.
pub(super) fn deal<T: Clone + Serialize + DeserializeOwned>(
    team: &Exchange,
    ranks: &[usize],
    offer: Result<&Offer>,
    lead: impl FnOnce(Index) -> Result<T>,
) -> Result<(Vec<usize>, T)> {
    let claims = team.agree(offer.and_then(|offer| claims(team, offer)))?;
    let mut holders = Vec::new();
    let report = judge(team.route(claims)?, ranks, &mut holders);
    let (turns, verdict) = team.deal(report, |reports| {
        let (turns, mut index) = (turns(&reports), Index::new());
        for Report { values, tensors } in reports {
            index.values.extend(values);
            index.tensors.extend(tensors.into_iter().map(|(name, stored, ..)| (name, stored)));
        }
        let verdict = lead(index)?;
        Ok(turns.into_iter().map(|turns| (turns, verdict.clone())).collect())
    })?;
    let writers = holders.iter().zip(turns).flat_map(|(pieces, turn)| {
        pieces.iter().map(move |replicas| replicas[turn % replicas.len()])
    });
    Ok((team.route(writers.collect())?, verdict))
}

/// This rank's claims, each with its owner.
fn claims(team: &Exchange, offer: &Offer) -> Result<Vec<(usize, Claim)>> {
    let (ranks, from) = (team.size(), team.index());
    let claim = |name: &String, thing| {
        (fingerprint(name) as usize % ranks, Claim { name: name.clone(), from, thing })
    };
    let tensors = offer.tensors.iter().enumerate().map(|(at, (name, tensor))| {
        let (layout, piece) = (tensor.layout(), tensor.local_tensor());
        ensure!(
            !layout.is_pending(),
            "{name:?} is {layout}, so its ranks hold terms and not values; redistribute it first"
        );
        let holds = layout.mesh().coordinate().is_some() && piece.numel() > 0;
        let axes = layout.placements().into_iter().zip(layout.mesh().sizes());
        let cuts = axes.filter(|(on, _)| *on != Placement::Replicate).map(|(_, size)| size);
        let is_shared = layout.mesh().size() != ranks || cuts.product::<usize>() < ranks;
        let is_cut = layout.mesh().size() == ranks && holds && !layout.is_replicated();
        let held = Held {
            at,
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            runs: holds.then(|| index::runs_of(&layout.held())),
            crc32: (holds && is_shared && ranks > 1).then(|| checksum(piece)).transpose()?,
            origin: is_cut.then(|| origin_of(tensor).shared()),
        };
        Ok(claim(name, Thing::Tensor(held)))
    });
    let values =
        offer.values.iter().map(|(name, value)| Ok(claim(name, Thing::Value(value.clone()))));
    tensors.chain(values).collect()
}

/// Checks the claims to this rank's names, and lists the `holders` of each piece of each tensor of the report.
fn judge(
    mut claims: Vec<Claim>,
    ranks: &[usize],
    holders: &mut Vec<Vec<Holders>>,
) -> Result<Report> {
    claims.sort_by(|a, b| (&a.name, a.from).cmp(&(&b.name, b.from)));
    let mut report = Report::default();
    for claims in claims.chunk_by(|a, b| a.name == b.name) {
        let (name, mut values, mut tensors) = (&claims[0].name, Vec::new(), Vec::new());
        for Claim { from, thing, .. } in claims {
            match thing {
                Thing::Value(value) => values.push(value),
                Thing::Tensor(held) => tensors.push((*from, held)),
            }
        }
        if let Some((one, other)) = values.iter().tuple_windows().find(|(a, b)| a != b) {
            return Err(usage!("{name:?} is {one} on one rank and {other} on another"));
        }
        report.values.extend(values.first().map(|&value| (name.clone(), value.clone())));
        let Some((_, Held { dtype, shape, .. })) = tensors.first() else { continue };
        let pieces = pieces(name, &tensors, ranks)?;
        let sizes = pieces.iter().map(|(runs, of)| (index::numel(runs) * dtype.size(), of.len()));
        let (bytes, replicas) = sizes.max().unwrap_or((0, 1));
        let stored = Stored { dtype: *dtype, shape: shape.clone(), pieces: Vec::new() };
        report.tensors.push((name.clone(), stored, bytes, replicas));
        holders.push(pieces.into_values().collect());
    }
    Ok(report)
}

/// The pieces of one tensor with their holders, if the `claims` agree and cover each element once.
fn pieces<'a>(
    name: &str,
    claims: &[(usize, &'a Held)],
    ranks: &[usize],
) -> Result<BTreeMap<&'a [Runs], Holders>> {
    let origins = claims.iter().filter_map(|(from, held)| Some((ranks[*from], held.origin?)));
    if let Some((one, other)) = origins.tuple_windows().find(|(a, b)| a.1 != b.1) {
        return Err(usage!(
            "ranks {} and {} computed their pieces of {name:?} from different values",
            one.0,
            other.0
        ));
    }
    let (first, mut pieces, mut checksums) =
        (claims[0].1, BTreeMap::<_, Vec<_>>::new(), HashMap::new());
    for &(from, Held { at, dtype, shape, runs, crc32, .. }) in claims {
        ensure!(
            (first.dtype, &first.shape) == (*dtype, shape),
            "{name:?} is {}{:?} on one rank and {dtype}{shape:?} on another",
            first.dtype,
            first.shape
        );
        let Some(runs) = runs.as_deref() else { continue };
        let (other, theirs) = *checksums.entry(runs).or_insert((from, crc32));
        ensure!(
            theirs == crc32,
            "ranks {} and {} hold different values as {name:?}; if they are not meant to be \
             replicas, give each its own name, or join them with from_local",
            ranks[other],
            ranks[from]
        );
        pieces.entry(runs).or_default().push((from, *at));
    }
    let tiling = index::check_tiling(&first.shape, pieces.keys().copied());
    tiling.map(|()| pieces).map_err(|error| error.about(format_args!("{name:?}")))
}

/// For each tensor of each report, which of its replicas writes it: the one that has least so far.
fn turns(reports: &[Report]) -> Vec<Vec<usize>> {
    let mut turns = reports.iter().map(|report| vec![0; report.tensors.len()]).collect_vec();
    let all = reports.iter().enumerate().flat_map(|(owner, report)| {
        let tensors = report.tensors.iter().enumerate();
        tensors.map(move |(at, (name, _, bytes, replicas))| {
            (Reverse(*bytes), name, *replicas, owner, at)
        })
    });
    let mut loads = HashMap::<_, BinaryHeap<_>>::new();
    for (Reverse(bytes), _, replicas, owner, at) in all.sorted() {
        let idle = || (0..replicas).map(|turn| Reverse((0, turn))).collect();
        if let Some(mut least) = loads.entry(replicas).or_insert_with(idle).peek_mut() {
            let Reverse((load, turn)) = &mut *least;
            (*load, turns[owner][at]) = (*load + bytes, *turn);
        }
    }
    turns
}
