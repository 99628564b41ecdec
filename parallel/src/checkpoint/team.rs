//! How the ranks of a save or a restore come to one decision, or one error.
//!
//! The first rank leads. A rank whose own work fails still takes part, so that all ranks return
//! the same error and the job can go on.

use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use shardwise_mesh::{Backend, DeviceMesh, Group};
use shardwise_tensor::{Element, Error, ErrorKind, Result, Tensor, ensure, usage};

pub(super) struct Team {
    group: Group,
    /// This rank's position. The leader's is 0.
    pub index: usize,
}

/// An error on its way to other ranks.
#[derive(Serialize, Deserialize)]
struct Failure {
    kind: usize,
    message: String,
    rank: usize,
}

/// The kinds that a rank's own work can fail with. Any other counts as the first.
const KINDS: [ErrorKind; 4] =
    [ErrorKind::PeerFailed, ErrorKind::Usage, ErrorKind::Io, ErrorKind::Backend];

impl Team {
    pub fn of(mesh: &DeviceMesh) -> Result<Self> {
        let (world, rank) = (mesh.world(), mesh.world().rank());
        ensure!(
            world.backend() != Backend::Fake || mesh.size() == 1,
            "a checkpoint needs all ranks of its mesh, and the fake backend plays only one"
        );
        let group = mesh.whole_group()?;
        let index = group.index().ok_or_else(|| usage!("rank {rank} is outside mesh {mesh}"))?;
        Ok(Self { group, index })
    }

    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// The leader alone does `work`, and all get its result.
    pub fn lead<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let message = if self.index == 0 { self.encode(work())? } else { Vec::new() };
        decode(&self.broadcast(message)?)
    }

    /// The leader gives `judge` every rank's report, and all get the verdict. If a report is an
    /// error, all get the first such instead.
    pub fn decide<R: Serialize + DeserializeOwned, T: Serialize + DeserializeOwned>(
        &self,
        report: Result<R>,
        judge: impl FnOnce(Vec<R>) -> Result<T>,
    ) -> Result<T> {
        let reports = self.gather(self.encode(report)?)?;
        self.lead(|| judge(reports.iter().map(|report| decode(report)).try_collect()?))
    }

    /// [`decide`](Self::decide) with a verdict of its own for each rank.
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

    /// Succeeds if `outcome` did on every rank.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        self.decide(outcome.as_ref().map(drop).map_err(Error::clone), |_| Ok(()))?;
        outcome
    }

    fn encode<T: Serialize>(&self, outcome: Result<T>) -> Result<Vec<u8>> {
        let outcome = outcome.map_err(|error| Failure {
            kind: KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0),
            message: error.message().to_owned(),
            rank: error.rank().unwrap_or(self.group.world().rank()),
        });
        serde_json::to_vec(&outcome).map_err(|cause| usage!("can't encode a report: {cause}"))
    }

    /// Every rank's message, on the leader alone.
    fn gather(&self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let length = self.tensor(&[message.len() as i64])?;
        let lengths = self.read::<i64>(&self.group.all_gather(&length)?.wait()?)?;
        let lengths = lengths.into_iter().map(|length| length as usize).collect_vec();
        let joined = self.group.gather_uneven(&self.tensor(&message)?, &lengths, 0)?.wait()?;
        let Some(joined) = joined else { return Ok(Vec::new()) };
        let mut bytes = self.read::<u8>(&joined)?.into_iter();
        Ok(lengths.iter().map(|&length| bytes.by_ref().take(length).collect()).collect())
    }

    /// The leader's message.
    fn broadcast(&self, mut message: Vec<u8>) -> Result<Vec<u8>> {
        let length = self.group.broadcast(&self.tensor(&[message.len() as i64])?, 0)?.wait()?;
        message.resize(self.read::<i64>(&length)?[0] as usize, 0);
        self.read(&self.group.broadcast(&self.tensor(&message)?, 0)?.wait()?)
    }

    fn tensor<T: Element>(&self, values: &[T]) -> Result<Tensor> {
        Tensor::from_slice(values, &[values.len()])?.to_device(self.group.world().device())
    }

    /// Only what all ranks agreed on may be acted on, and an abort is noticed here.
    fn read<T: Element>(&self, tensor: &Tensor) -> Result<Vec<T>> {
        self.group.world().synchronize()?;
        tensor.to_vec()
    }
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    let outcome: Result<T, Failure> = serde_json::from_slice(message).map_err(|cause| {
        Error::new(
            ErrorKind::Mismatch,
            format!("the ranks of a checkpoint are out of step: {cause}"),
        )
    })?;
    outcome
        .map_err(|Failure { kind, message, rank }| Error::new(KINDS[kind], message).on_rank(rank))
}
