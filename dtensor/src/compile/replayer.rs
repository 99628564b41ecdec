//! The programs of one closure, and when each is trusted.
//!
//! The first run makes what is made lazily, so it is not recorded. Any later run of the closure is,
//! and a recording that equals an earlier one becomes a program.

use std::fmt;

use shardwise_mesh::DeviceMesh;
use shardwise_mesh::seam::is_recording;
use shardwise_tensor::seam::program::{self, Arena, Executable, Passes, Program};
use shardwise_tensor::{Call, Result, context};

use super::binding::{Binding, Start};
use super::record::{because, record};
use super::vote::{Verdict, of_collectives, vote};
use crate::origin::Origin;
use crate::rows::Survey;
use crate::state::Form;
use crate::strict::is_strict;
use crate::{DTensor, is_grad_enabled};

/// How many recordings are kept. The one that has been idle longest goes first.
const MOST_RECORDINGS: usize = 32;
/// How many recordings in a row may be spoiled, and how many for one key may fail to become a replay.
const PATIENCE: (usize, usize) = (2, 8);

/// What [`compile`](super::compile) is made of, for a closure that is given anew in each run.
pub struct Replayer {
    mesh: DeviceMesh,
    passes: Passes,
    /// The latest is last.
    recordings: Vec<Recorded>,
    arena: Arena,
    runs: u64,
    replays: u64,
    is_warm: bool,
    spoiled: usize,
    progress: Progress,
    cause: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Trying,
    /// The other ranks hear of it in the next run.
    GivingUp,
    Eager,
}

struct Recorded {
    key: Key,
    program: Program,
    binding: Binding,
    /// Once a second recording has agreed.
    ready: Option<Ready>,
    /// How many runs with its key, up to its own, have been no replay since one was.
    misses: usize,
}

struct Ready {
    executable: Executable,
    /// The run in which it was made, which must be the same on all ranks.
    run: u64,
    /// Its part in each vote.
    collectives: i64,
}

/// The hash of the state, and the modes.
type Key = (u64, [bool; 3]);

/// Provided while a step's closure runs. A step within it is part of that one.
struct Within;

impl Replayer {
    /// For the ranks of `mesh`.
    pub fn new(mesh: &DeviceMesh) -> Self {
        Self {
            mesh: mesh.clone(),
            passes: Passes::All,
            recordings: Vec::new(),
            arena: Arena::default(),
            runs: 0,
            replays: 0,
            is_warm: false,
            spoiled: 0,
            progress: Progress::Trying,
            cause: Some("it has not run yet".into()),
        }
    }

    /// With other passes.
    pub fn passes(self, passes: Passes) -> Self {
        Self { passes, ..self }
    }

    /// Records the first run too, since what is made lazily is there already.
    pub fn warm(self) -> Self {
        Self { is_warm: true, ..self }
    }

    /// Always runs the closure, for this `cause`.
    pub fn eager(self, cause: &str) -> Self {
        Self { progress: Progress::Eager, cause: Some(cause.into()), ..self }
    }

    /// How many runs have been replays.
    pub fn replays(&self) -> u64 {
        self.replays
    }

    /// Frees the arena until the next replay.
    pub fn free_memory(&mut self) {
        self.arena = Arena::default();
    }

    /// Why the last run was no replay, unless it was one.
    pub fn eager_because(&self) -> Option<&str> {
        self.cause.as_deref()
    }

    /// Takes the `step`, or replays it. `hash` tells apart the states for which it makes other calls.
    #[track_caller]
    pub fn run<S>(
        &mut self,
        state: &mut S,
        inputs: &[&DTensor],
        hash: impl Fn(&S) -> u64,
        step: impl FnOnce(&mut S, &[DTensor]) -> Result<Vec<DTensor>>,
    ) -> Result<Vec<DTensor>> {
        // What a replay does is the work of this call, but the closure's calls are its own.
        let (outer, _call) = (Call::current(), Call::enter("Compiled::run"));
        let step = |state: &mut S, inputs: &[DTensor]| {
            let _closure = (Call::resume(outer), context::provide(Within));
            step(state, inputs)
        };
        let key = (hash(state), [is_grad_enabled(), is_strict(), context::NARROW.get()]);
        let is_nested = context::provided::<Within>().is_some()
            || program::is_recording()
            || Survey::is_running(self.mesh.world());
        let mut records = false;
        if is_nested || self.mesh.coordinate().is_none() {
            self.cause = Some(
                "it is within a checkpoint, a pipeline or another step, or outside its mesh".into(),
            );
        } else if self.progress != Progress::Eager {
            let is_tracked = inputs.iter().any(|input| input.is_tracked());
            if let Some(outputs) = self.try_replay(key, inputs, is_tracked)? {
                return outputs;
            }
            records = self.progress == Progress::Trying
                && std::mem::replace(&mut self.is_warm, true)
                && !is_tracked;
        }
        // The closure's own buffers must not come on top of it.
        self.free_memory();
        if !records {
            let outputs = step(state, &Vec::from_iter(inputs.iter().copied().cloned()))?;
            return Ok(outputs.iter().map(DTensor::detach).collect());
        }
        let (outputs, outcome) = record(&self.mesh, inputs, |inputs| step(state, inputs))?;
        match outcome.and_then(|it| {
            if hash(state) == key.0 {
                Ok(it)
            } else {
                Err("it changes the hash of its state".into())
            }
        }) {
            Ok((program, binding)) => self.keep(key, program, binding)?,
            Err(cause) => {
                (self.spoiled, self.cause) = (self.spoiled + 1, Some(cause));
                self.give_up_if(self.spoiled >= PATIENCE.0);
            }
        }
        Ok(outputs)
    }

    /// What a replay gives, if all ranks can make one.
    fn try_replay(
        &mut self,
        key: Key,
        inputs: &[&DTensor],
        is_tracked: bool,
    ) -> Result<Option<Result<Vec<DTensor>>>> {
        self.runs += 1;
        let mut found = if is_tracked { None } else { self.find(key, inputs)? };
        // In the first run no rank has a program.
        let ballot = found.as_mut().map(|(_, start)| &start.ballot);
        let verdict = if self.runs == 1 {
            Verdict::RunClosure
        } else {
            vote(&self.mesh, ballot, self.progress == Progress::GivingUp)?
        };
        let (Verdict::Replay, Some((at, start))) = (&verdict, found) else {
            if self.progress == Progress::Trying {
                self.cause = Some(
                    match verdict {
                        Verdict::GiveUp => "another rank can't replay it",
                        _ if is_tracked => "an input has a history, or requires a gradient",
                        _ => "no two recordings have agreed yet",
                    }
                    .into(),
                );
            }
            match verdict {
                Verdict::GiveUp => (self.progress, self.recordings) = (Progress::Eager, Vec::new()),
                Verdict::Uncoalesce => self.passes = self.passes.min(Passes::Local),
                _ => {}
            }
            return Ok(None);
        };
        (self.replays, self.spoiled, self.cause) = (self.replays + 1, 0, None);
        self.recordings[at..].rotate_left(1);
        let Some(Recorded { binding, ready: Some(Ready { executable, .. }), misses, .. }) =
            self.recordings.last_mut()
        else {
            unreachable!("it has just been found")
        };
        let (arena, is_logged) = (&mut self.arena, is_recording(self.mesh.world()));
        *misses = 0;
        Ok(Some(
            binding.replay(start, self.runs, |inputs| executable.run(inputs, arena, is_logged)),
        ))
    }

    /// The place of a program that holds for these inputs and the state as it is, and its start.
    fn find(&self, key: Key, inputs: &[&DTensor]) -> Result<Option<(usize, Start)>> {
        for (at, recorded) in self.recordings.iter().enumerate().rev() {
            let Recorded { program, binding, ready: Some(Ready { run, collectives, .. }), .. } =
                recorded
            else {
                continue;
            };
            let fits = |(form, input): (&Form, &&DTensor)| form.is_of(input);
            let is_for_them = recorded.key == key
                && binding.arguments.len() == inputs.len()
                && binding.arguments.iter().zip(inputs).all(fits);
            if is_for_them && let Some(mut start) = binding.start(program, inputs)? {
                start.ballot.add(&self.mesh, &Origin::default().with(run));
                start.ballot.collectives = *collectives;
                return Ok(Some((at, start)));
            }
        }
        Ok(None)
    }

    /// Keeps a recording, as a program if it equals an earlier one.
    fn keep(&mut self, key: Key, program: Program, binding: Binding) -> Result<()> {
        let is_akin =
            |other: &Recorded| other.key == key && other.binding.arguments == binding.arguments;
        let (latest, mut ready) = (self.recordings.iter().rfind(|other| is_akin(other)), None);
        let misses = latest.map_or(0, |latest| latest.misses) + 1;
        // Only the latest that began alike counts. One in between that differs shows state of the closure's own.
        let began_alike = self
            .recordings
            .iter()
            .rposition(|other| is_akin(other) && other.binding.begins_like(&binding));
        let is_twin = |&at: &usize| {
            let other = &self.recordings[at];
            other.binding.is_like(&binding) && other.program.difference(&program).is_none()
        };
        if let Some(twin) = began_alike.filter(is_twin) {
            let cause = match self.recordings.remove(twin).ready {
                Some(_) => "the ranks did not all have the same program and values",
                None => "it has only just been recorded",
            };
            let executable = program.compile(self.passes, binding.arguments.len())?;
            let collectives = of_collectives(&executable, self.mesh.world().rank());
            ready = Some(Ready { executable, run: self.runs, collectives });
            self.cause = Some(cause.into());
        } else if let Some(latest) = latest {
            self.cause = Some(because(
                "its calls, numbers or state differ from run to run",
                latest.program.difference(&program).flatten(),
            ));
        }
        self.recordings.retain(|other| {
            other.program.is_current() && !(is_akin(other) && other.binding.begins_like(&binding))
        });
        self.recordings.drain(..self.recordings.len().saturating_sub(MOST_RECORDINGS - 1));
        self.recordings.push(Recorded { key, program, binding, ready, misses });
        self.spoiled = 0;
        self.give_up_if(misses >= PATIENCE.1);
        Ok(())
    }

    fn give_up_if(&mut self, is_hopeless: bool) {
        if is_hopeless {
            (self.progress, self.recordings) = (Progress::GivingUp, Vec::new());
        }
    }
}

/// The program that was used or made last, if there is one.
impl fmt::Display for Replayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let latest = self.recordings.iter().rev().find_map(|recorded| recorded.ready.as_ref());
        latest.map_or(Ok(()), |ready| ready.executable.fmt(f))
    }
}

impl fmt::Debug for Replayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Compiled({} replays on {})", self.replays, self.mesh)
    }
}
