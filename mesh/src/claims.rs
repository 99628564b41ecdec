//! What a rank has taken to be the same on other ranks, and what it has read.
//!
//! Collectives compare only a fingerprint of what their input was computed from. These lists are
//! for the words when that differs, and for values that no collective carried.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::sync::{Arc, Mutex};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use shardwise_tensor::{Call, Error, ErrorKind};

use crate::fault::Fault;
use crate::members::{GroupId, fingerprint};
use crate::sync::lock;

/// How many of a rank's latest claims go into a dispute, and with its reads.
const CLAIMS_IN_DISPUTE: usize = 64;
const CLAIMS_WITH_READS: usize = 8;
/// How many lines' reads are compared when a job ends.
const READS_COMPARED: usize = 64;

/// What a claim is of that stands for an error.
const AN_ERROR: &str = "error";

/// A line of the user's program, perhaps in another process.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Site {
    line: u32,
    file: Cow<'static, str>,
}

impl Site {
    pub fn current() -> Self {
        let site = Call::current().map(|call| call.site());
        site.map_or_else(Self::default, |site| Self { line: site.line(), file: site.file().into() })
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// A rank's word that all members of a group have these values.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    /// The same for the members' claims about one thing.
    identity: u64,
    values: u64,
    what: Cow<'static, str>,
    subject: Option<Arc<str>>,
    site: Site,
}

impl Claim {
    /// The latest of `mine` that one of `theirs` contradicts.
    pub fn contradicted<'a>(mine: &'a [Claim], theirs: &[Claim]) -> Option<&'a Claim> {
        let differ = |a: &Claim, b: &Claim| {
            a.identity == b.identity && a.values != b.values && a.what != AN_ERROR
        };
        mine.iter().rfind(|claim| theirs.iter().any(|other| differ(claim, other)))
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.what)?;
        self.subject.iter().try_for_each(|subject| write!(f, " for {subject}"))?;
        write!(f, " at {}", self.site)
    }
}

/// One rank's claims and reads. Clones share them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Journal(Arc<Mutex<Entries>>);

#[derive(Debug, Default)]
struct Entries {
    latest: VecDeque<Claim>,
    counts: HashMap<u64, u64>,
    /// For each line, which tensors it has read, and what those were computed from.
    reads: HashMap<(GroupId, Site), (u64, u64)>,
    /// For each parameter, what its last update was computed from, and where.
    updates: HashMap<u64, (u64, Site)>,
    /// How many errors of its own pieces it has had since it was last asked.
    errors: u64,
}

impl Journal {
    /// Another process's journal, as far as it was sent.
    pub fn with_latest(claims: Vec<Claim>) -> Self {
        Self(Arc::new(Mutex::new(Entries { latest: claims.into(), ..Entries::default() })))
    }

    /// How often it has been asked for `key`.
    pub fn count(&self, key: u64) -> u64 {
        let entries = &mut *lock(&self.0);
        *entries.counts.entry(key).and_modify(|count| *count += 1).or_default()
    }

    /// Notes a claim, and gives its identity: the nth of its kind from this line.
    pub fn claim(
        &self,
        group: GroupId,
        what: &'static str,
        subject: Option<Arc<str>>,
        values: u64,
    ) -> u64 {
        let site = Site::current();
        let kind = fingerprint((group, what, &subject, &site));
        let identity = fingerprint((kind, self.count(kind)));
        let latest = &mut lock(&self.0).latest;
        // An optimizer claims the same for each parameter, which must not push all else out.
        if latest
            .back()
            .is_some_and(|last| (&last.what[..], last.values, &last.site) == (what, values, &site))
        {
            return identity;
        }
        if latest.len() == CLAIMS_IN_DISPUTE {
            latest.pop_front();
        }
        latest.push_back(Claim { identity, values, what: what.into(), subject, site });
        identity
    }

    /// Notes an error that other ranks may not have had, for the report if they then drift apart.
    pub fn error(&self, group: GroupId, error: &Error) {
        self.claim(group, AN_ERROR, Some(error.to_string().into()), self.count(0));
    }

    /// Counts an error on the rank's own mesh.
    pub fn add_own_error(&self) {
        lock(&self.0).errors += 1;
    }

    /// That count, which starts again.
    pub fn take_own_errors(&self) -> u64 {
        std::mem::take(&mut lock(&self.0).errors)
    }

    pub fn latest(&self) -> Vec<Claim> {
        lock(&self.0).latest.iter().cloned().collect()
    }

    /// Notes that the host has read a tensor on which the members of `group` must agree.
    pub fn read(&self, group: GroupId, identity: u64, values: u64) {
        let reads = &mut lock(&self.0).reads;
        let so_far = reads.entry((group, Site::current())).or_default();
        *so_far = (fingerprint((so_far.0, identity)), fingerprint((so_far.1, values)));
    }

    /// Notes the latest update of a `parameter`, on which the members of `group` must agree.
    pub fn update(&self, group: GroupId, parameter: u64, values: u64) {
        lock(&self.0).updates.insert(fingerprint((group, parameter)), (values, Site::current()));
    }

    /// What `rank`, whose journal this is, has read, and how it has left its parameters.
    pub fn reads(&self, rank: usize) -> Reads {
        let Entries { latest, reads, updates, .. } = &*lock(&self.0);
        let claims: Arc<[Claim]> =
            latest.range(latest.len().saturating_sub(CLAIMS_WITH_READS)..).cloned().collect();
        let read = |is_update, values, site: &Site| Read {
            is_update,
            rank,
            values,
            site: site.clone(),
            claims: claims.clone(),
        };
        let reads = reads.iter().map(|(key, &(tensors, values))| {
            (fingerprint((key, tensors)), read(false, values, &key.1))
        });
        let updates = updates.iter().map(|(&key, (values, site))| (key, read(true, *values, site)));
        let some_updates = updates.k_smallest_by_key(READS_COMPARED / 4, |(key, _)| *key);
        Reads { lines: reads.chain(some_updates).collect(), conflict: None }
    }

    pub fn clear(&self) {
        *lock(&self.0) = Entries::default();
    }
}

/// What some ranks have read. A rank may read alone, so only lines on which two ranks have read
/// the same tensors are compared.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Reads {
    lines: BTreeMap<u64, Read>,
    pub conflict: Option<Fault>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Read {
    is_update: bool,
    rank: usize,
    values: u64,
    site: Site,
    claims: Arc<[Claim]>,
}

impl Reads {
    /// Adds those of other ranks.
    pub fn merge(&mut self, other: Reads) {
        self.conflict = self.conflict.take().or(other.conflict);
        for (key, read) in other.lines {
            let known = self.lines.entry(key).or_insert_with(|| read.clone());
            if known.values != read.values && self.conflict.is_none() {
                let (low, high) =
                    if known.rank < read.rank { (&*known, &read) } else { (&read, &*known) };
                let report = format!(
                    "ranks disagree on {} at {}\n  {}",
                    if read.is_update {
                        "a parameter that they last updated"
                    } else {
                        "a tensor that they read"
                    },
                    read.site,
                    drift(&format!("rank {}", high.rank), &high.claims, low.rank, &low.claims)
                );
                self.conflict = Some(Fault::new(ErrorKind::Mismatch, report));
            }
        }
        while self.lines.len() > READS_COMPARED {
            self.lines.pop_last();
        }
    }
}

/// Says why the tensor of the ranks `who`, with these `claims`, is not that of `rank`, with `theirs`.
pub(crate) fn drift(who: &str, claims: &[Claim], rank: usize, theirs: &[Claim]) -> String {
    let error_of = |mine: &[Claim], others: &[Claim]| {
        let is_alone = |claim: &&Claim| others.iter().all(|other| other.identity != claim.identity);
        mine.iter().filter(|claim| claim.what == AN_ERROR).rfind(is_alone)?.subject.clone()
    };
    let errors = [
        (who.to_owned(), error_of(claims, theirs)),
        (format!("rank {rank}"), error_of(theirs, claims)),
    ];
    let difference = match Claim::contradicted(claims, theirs) {
        Some(claim) => format!("{who} had other {claim} than rank {rank}"),
        None => format!(
            "{who} computed it from other tensors or numbers than rank {rank}, or by other operators"
        ),
    };
    let after = |(who, error): (String, Option<Arc<str>>)| {
        Some(format!("\n  {who} went on after an error that others did not have: {}", error?))
    };
    difference + &String::from_iter(errors.into_iter().filter_map(after))
}
