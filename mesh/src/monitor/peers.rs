//! What a process knows of the job's other processes, and how it parts from them.

use std::collections::HashMap;
use std::time::Duration;

use super::consensus::Consensus;
use super::matching::Digest;
use super::message::{Message, News, Outbox, Stage, Status};
use super::topology::{Tally, overlay, tree};
use crate::stopwatch::Stopwatch;

/// How long the answers to an inquiry are waited for, and how much longer for each rank.
const INQUIRY: Duration = Duration::from_secs(1);
const INQUIRY_PER_RANK: Duration = Duration::from_millis(2);

/// The protocol's state in a process that runs one rank among others. It does no input or output.
pub(super) struct Peers {
    pub rank: usize,
    size: usize,
    pub stage: Stage,
    pub consensus: Consensus,
    pub outbox: Outbox,
    /// The latest status of each rank that has sent one.
    pub statuses: HashMap<usize, Status>,
    /// The version of the last status that this process sent.
    announced: (u64, Stage),
    inquiry: Option<Inquiry>,
    closing: Tally,
}

struct Inquiry {
    number: u64,
    since: Stopwatch,
    answers: usize,
}

impl Peers {
    pub fn new(rank: usize, size: usize) -> Self {
        let (consensus, mut outbox, statuses, closing) = <(_, Outbox, _, _)>::default();
        overlay(rank, size).for_each(|neighbour| outbox.add_contact(neighbour));
        let (stage, announced) = (Stage::Running, (0, Stage::Running));
        Self { rank, size, stage, consensus, outbox, statuses, announced, inquiry: None, closing }
    }

    /// Passes news on to the neighbours that it did not come `from`.
    pub fn spread(&mut self, from: Option<usize>, news: News) {
        let neighbours = overlay(self.rank, self.size).filter(|&to| Some(to) != from);
        self.outbox.send(neighbours, &Message::News(news));
    }

    /// Asks every rank for its status, unless somebody just has. Says whether the answers are in,
    /// or have had their time.
    pub fn inquire(&mut self) -> bool {
        let patience = INQUIRY + INQUIRY_PER_RANK * self.size as u32;
        match self.inquiry.as_ref().map(|inquiry| (inquiry.answers, inquiry.since.elapsed())) {
            Some((answers, age)) if age < 2 * patience => {
                answers + 1 == self.size || age >= patience
            }
            _ => {
                self.hear_inquiry(None, self.last_inquiry() + 1);
                false
            }
        }
    }

    pub fn hear_inquiry(&mut self, from: Option<usize>, number: u64) {
        if number > self.last_inquiry() {
            self.inquiry = Some(Inquiry { number, since: Stopwatch::start(), answers: 0 });
            self.spread(from, News::Inquiry(number));
        }
    }

    /// Keeps a status and passes it on, if it is news. It comes after the inquiry that it answers,
    /// since every process passes on both in order.
    pub fn hear_status(&mut self, from: usize, status: Status) {
        let known = self.statuses.get(&status.rank).map(|known| (known.inquiry, known.stage));
        if status.rank == self.rank || known >= Some((status.inquiry, status.stage)) {
            return;
        }
        if let Some(inquiry) = &mut self.inquiry
            && status.inquiry == inquiry.number
            && known.is_none_or(|(answered, _)| answered < inquiry.number)
        {
            inquiry.answers += 1;
        }
        for (id, number, site) in &status.divergences {
            if let Some(sequence) = self.consensus.sequence(*id) {
                sequence.note_divergence(*number, status.rank, site);
            }
        }
        self.spread(Some(from), News::Status(Box::new(status.clone())));
        self.statuses.insert(status.rank, status);
    }

    /// The version of the status that is due, if one is: the answer to an inquiry, or word that a
    /// rank which is missed has ended. An end that nobody notices is not announced.
    pub fn status_due(&mut self) -> Option<(u64, Stage)> {
        let (answered, stage) = self.announced;
        let has_ended = stage == Stage::Running && self.stage > stage;
        (answered < self.last_inquiry() || has_ended && self.consensus.is_missed()).then(|| {
            self.announced = (self.last_inquiry(), self.stage);
            self.announced
        })
    }

    /// Begins to part. Goodbyes are said once every process has done the same.
    pub fn close(&mut self) {
        (self.stage, self.closing.own) = (Stage::Closing, Some(Digest::default()));
        self.advance_closing();
    }

    pub fn hear_done(&mut self, from: usize) {
        self.closing.hear(from, Digest::default());
        self.advance_closing();
    }

    fn advance_closing(&mut self) {
        let tell = |to, _| self.outbox.send([to], &Message::Done);
        if self.closing.advance(&tree(self.rank, self.size), tell).is_some() {
            self.outbox.say_goodbye();
        }
    }

    fn last_inquiry(&self) -> u64 {
        self.inquiry.as_ref().map_or(0, |inquiry| inquiry.number)
    }
}
