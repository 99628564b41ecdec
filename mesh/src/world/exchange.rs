//! Small values that the members of a group share on the host: shapes, lengths, reports, errors.
//!
//! They travel in the group's own collectives, so they are checked and recorded as any others are.
//! The first member leads. A member whose own work fails still takes part, so that all return the
//! same error and the job can go on.

use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use shardwise_tensor::{Element, Error, ErrorKind, Result, Tensor, ensure, usage};

use super::group::Group;
use super::handle::Handle;
use crate::backend::Backend;
use crate::collective::ReduceOp;
use crate::fault::Fault;

/// One member's way to share values with the rest of its group. All must make the same calls.
///
/// On the fake backend, every member is taken to have this one's numbers.
pub struct Exchange {
    group: Group,
    index: usize,
}

impl Exchange {
    /// Fails if this rank is not a member of `group`.
    pub fn new(group: Group) -> Result<Self> {
        Ok(Self { index: group.position()?, group })
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// This member's position. The leader's is 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// All members' numbers, in their order. Each gives as many.
    pub fn all_gather(&self, mine: &[usize]) -> Result<Vec<usize>> {
        self.numbers(mine, Group::all_gather, mine)
    }

    /// Divides `mine` evenly among the members, and gives what each has for this one.
    pub fn all_to_all(&self, mine: &[usize]) -> Result<Vec<usize>> {
        let each = mine.len() / self.size();
        self.numbers(mine, Group::all_to_all, &mine[self.index * each..][..each])
    }

    /// Every member's bytes, on the leader, and nothing elsewhere. A fake rank gets its own.
    pub fn gather(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let lengths = self.all_gather(&[mine.len()])?;
        let joined = self.group.gather_uneven(&self.tensor(&mine)?, &lengths, 0)?.wait()?;
        let joined = match joined {
            _ if self.is_fake() => return Ok(vec![mine]),
            None => return self.group.world().synchronize().map(|()| Vec::new()),
            Some(joined) => self.read::<u8>(&joined)?,
        };
        let mut rest = &joined[..];
        Ok(lengths.iter().filter_map(|&length| rest.split_off(..length)).map(Vec::from).collect())
    }

    /// The leader alone does `work`, and all get its result.
    pub fn lead<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        ensure!(!self.is_fake(), "the fake backend plays only one member of {}", self.group);
        let mut message = if self.index == 0 { self.encode(work())? } else { Vec::new() };
        let length = self.numbers(&[message.len()], |group, x| group.broadcast(x, 0), &[])?;
        message.resize(length[0], 0);
        decode(&self.read(&self.group.broadcast(&self.tensor(&message)?, 0)?.wait()?)?)
    }

    /// The leader gives `judge` every member's report, and all get the verdict. If a report is an
    /// error, all get the first such instead.
    pub fn decide<R: Serialize + DeserializeOwned, T: Serialize + DeserializeOwned>(
        &self,
        report: Result<R>,
        judge: impl FnOnce(Vec<R>) -> Result<T>,
    ) -> Result<T> {
        let reports = self.gather(self.encode(report)?)?;
        self.lead(|| judge(reports.iter().map(|report| decode(report)).try_collect()?))
    }

    /// [`decide`](Self::decide) with a verdict of its own for each member.
    pub fn deal<R: Serialize + DeserializeOwned, T: Serialize + DeserializeOwned>(
        &self,
        report: Result<R>,
        judge: impl FnOnce(Vec<R>) -> Result<Vec<T>>,
    ) -> Result<T> {
        let mut joined = Vec::new();
        let lengths = self.decide(report, |reports| {
            let append = |verdict| {
                let message = self.encode(Ok(verdict))?;
                joined.extend_from_slice(&message);
                Ok(message.len())
            };
            judge(reports)?.into_iter().map(append).collect::<Result<Vec<_>>>()
        })?;
        let all = match self.index {
            0 => self.tensor(&joined)?,
            _ => self.tensor(&[0_u8])?.expand(&[lengths.iter().sum()])?,
        };
        decode(&self.read(&self.group.scatter_uneven(&all, &lengths, 0)?.wait()?)?)
    }

    /// Takes each parcel to the member at its position, and gives those that have come here, in no
    /// particular order. They travel in ⌈log₂ n⌉ hops, so a member talks to few others.
    pub fn route<T: Serialize + DeserializeOwned>(
        &self,
        mut parcels: Vec<(usize, T)>,
    ) -> Result<Vec<T>> {
        let (me, size) = (self.index, self.size());
        for hop in (0..).map(|bit| 1 << bit).take_while(|&hop| hop < size) {
            let leaves = |(to, _): &mut (usize, T)| ((*to + size - me) % size) & hop != 0;
            let message = self.encode(Ok(parcels.extract_if(.., leaves).collect_vec()))?;
            let (to, from) = (Some((me + hop) % size), Some((me + size - hop) % size));
            let length =
                self.numbers(&[message.len()], |group, x| group.permute(x, to, from, &[1]), &[])?;
            let arrived = self.group.permute(&self.tensor(&message)?, to, from, &length)?.wait()?;
            parcels.extend(decode::<Vec<_>>(&self.read(&arrived)?)?);
        }
        Ok(parcels.into_iter().map(|(_, parcel)| parcel).collect())
    }

    /// Whether `fact` holds on every member.
    pub fn all(&self, fact: bool) -> Result<bool> {
        let least = |group: &Group, x: &Tensor| group.all_reduce(x, ReduceOp::Min);
        Ok(self.numbers(&[fact.into()], least, &[fact.into()])?[0] == 1)
    }

    /// Succeeds if `outcome` did on every member.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.decide(outcome.as_ref().map(drop).map_err(Error::clone), |_| Ok(()))?;
        outcome
    }

    /// What a collective makes of `mine`, or in a fake world, `faked` from each member.
    fn numbers(
        &self,
        mine: &[usize],
        start: impl FnOnce(&Group, &Tensor) -> Result<Handle>,
        faked: &[usize],
    ) -> Result<Vec<usize>> {
        let mine = self.tensor(&mine.iter().map(|&number| number as i64).collect_vec())?;
        let result = start(&self.group, &mine)?.wait()?;
        if self.is_fake() {
            return Ok(faked.repeat(self.size()));
        }
        Ok(self.read::<i64>(&result)?.into_iter().map(|number| number as usize).collect())
    }

    fn is_fake(&self) -> bool {
        self.group.world().backend() == Backend::Fake && self.size() > 1
    }

    /// An error goes with the rank on which it happened.
    fn encode<T: Serialize>(&self, outcome: Result<T>) -> Result<Vec<u8>> {
        let me = self.group.world().rank();
        let outcome = outcome.map_err(|error| (Fault::of(&error), error.rank().unwrap_or(me)));
        serde_json::to_vec(&outcome).map_err(|cause| usage!("can't encode a report: {cause}"))
    }

    /// A group of one needs no device, which may be one that holds no values.
    fn tensor<T: Element>(&self, values: &[T]) -> Result<Tensor> {
        let (device, tensor) =
            (self.group.world().device(), Tensor::from_slice(values, &[values.len()])?);
        if self.size() == 1 { Ok(tensor) } else { tensor.to_device(device) }
    }

    /// Only what all ranks agreed on may be acted on, and an abort is noticed here.
    fn read<T: Element>(&self, tensor: &Tensor) -> Result<Vec<T>> {
        self.group.world().synchronize()?;
        tensor.to_vec()
    }
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    let outcome: Result<T, (Fault, usize)> = serde_json::from_slice(message).map_err(|cause| {
        Error::new(ErrorKind::Mismatch, format!("the ranks' reports are out of step: {cause}"))
    })?;
    outcome.map_err(|(fault, rank)| fault.to_error().on_rank(rank))
}
