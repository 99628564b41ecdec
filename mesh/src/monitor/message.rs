//! What the monitors of a job's processes tell each other, and the queue in which it waits.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::matching::Digest;
use crate::collective::{Signature, Site};
use crate::fault::Fault;
use crate::members::{GroupId, Members};

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// For a neighbour in the group's tree.
    Group(GroupId, GroupMessage),
    /// For every process. Each passes it on, the first time that it hears it.
    News(News),
    /// Every rank on the sender's side of this edge of the job's tree has ended.
    Done,
    /// The sender's last message.
    Goodbye,
}

#[derive(Serialize, Deserialize)]
pub(super) enum GroupMessage {
    /// The calls on the sender's side of the edge. While all is well, nothing else is sent.
    Digest { number: u64, digest: Digest },
    /// One member's call in full, after the digests did not fit.
    Call { number: u64, member: usize, call: Arc<Signature>, divergence: Option<(u64, Site)> },
    /// The last rank of `chain` has been waiting for this round, and each one before it for the next.
    Probe { number: u64, waiter: Waiter, chain: Vec<usize> },
    /// What the first member chose to tell the group's traffic from that of others.
    CommunicatorId(Box<[u8]>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// The job's first failure, which ends every wait. The culprits are out of the job.
    Failure {
        fault: Fault,
        culprits: Vec<usize>,
    },
    /// This ends the ranks' computing too.
    Halt(Fault),
    /// Asks every rank for its status. Inquiries are numbered from 1.
    Inquiry(u64),
    Status(Box<Status>),
}

/// What in a rank can be stuck.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(super) enum Waiter {
    /// Its thread, which can post nothing until its wait ends.
    Host,
    /// Its device's stream, which runs collectives in the order in which they were started.
    Stream,
}

/// A wait that has lasted a while.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stall {
    pub members: Members,
    pub number: u64,
    pub call: Arc<Signature>,
    /// How far the waiter had come in each group.
    pub reached: Counts,
}

/// A number of calls for each of a rank's groups.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Counts(pub Vec<(GroupId, u64)>);

impl Counts {
    pub fn of(&self, group: GroupId) -> u64 {
        self.0.iter().find(|(id, _)| *id == group).map_or(0, |(_, count)| *count)
    }
}

/// A rank's last calls, each with its number in its group.
pub(super) type History = VecDeque<(u64, Arc<Signature>)>;

/// All that a report may need to know of a rank in another process.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Status {
    pub rank: usize,
    /// The last inquiry that it had heard.
    pub inquiry: u64,
    pub stage: Stage,
    pub posted: Counts,
    pub stalls: Vec<(Waiter, Stall)>,
    pub history: History,
    pub divergences: Vec<(GroupId, u64, Site)>,
}

/// How near a process is to its end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Stage {
    Running,
    /// Its rank will post nothing more.
    Ended,
    /// It only waits for the other processes.
    Closing,
}

/// Messages that the link has yet to take, and the processes that this one must part from.
#[derive(Default)]
pub(super) struct Outbox {
    pub queue: Vec<(usize, Arc<[u8]>)>,
    /// Those that it has spoken with, or may be spoken to by.
    contacts: BTreeSet<usize>,
    /// Those from which nothing more will come.
    parted: BTreeSet<usize>,
    said_goodbye: bool,
}

impl Outbox {
    pub fn send(&mut self, to: impl IntoIterator<Item = usize>, message: &Message) {
        let mut bytes = None;
        for to in to.into_iter().filter(|to| !self.said_goodbye && !self.parted.contains(to)) {
            self.contacts.insert(to);
            self.queue.push((to, bytes.get_or_insert_with(|| encode(message)).clone()));
        }
    }

    pub fn add_contact(&mut self, rank: usize) {
        if self.contacts.insert(rank) && self.said_goodbye {
            self.queue.push((rank, encode(&Message::Goodbye)));
        }
    }

    pub fn say_goodbye(&mut self) {
        if !std::mem::replace(&mut self.said_goodbye, true) {
            let goodbye = encode(&Message::Goodbye);
            self.queue.extend(self.contacts.iter().map(|&to| (to, goodbye.clone())));
        }
    }

    /// Notes that `rank` will say no more, and says whether that comes as a surprise.
    pub fn part_from(&mut self, rank: usize) -> bool {
        self.parted.insert(rank) && !self.said_goodbye
    }

    /// Whether nothing is left to say or to hear.
    pub fn is_closed(&self) -> bool {
        self.said_goodbye && self.queue.is_empty() && self.contacts.is_subset(&self.parted)
    }
}

fn encode(message: &Message) -> Arc<[u8]> {
    postcard::to_extend(message, Vec::with_capacity(64)).expect("messages are plain data").into()
}
