//! Which stretches of a program's steps run as a CUDA graph.
//!
//! A stretch is kernel calls on the arena, on constants and on state, whose addresses seldom change.
//! Collectives lie between stretches, so they are checked, timed and aborted as they always are.

use std::ops::Range;

use super::arena::Places;
use super::list::Program;
use crate::cuda::{Gpu, Graph};
use crate::tape::{Step, Work};
use crate::{Device, Kernel, Result};

pub(super) const GRAPHS: &str = "graphs";
/// Fewer launches take no longer than a graph's.
const FEWEST: usize = 3;

pub(super) struct Stretch {
    /// Among the steps that an unlogged run takes.
    pub steps: Range<usize>,
    /// Those that it uses outside the arena, and one within.
    pub buffers: Vec<usize>,
    gpu: &'static Gpu,
    /// Those of the buffers in the last run.
    addresses: Vec<usize>,
    graph: Option<Graph>,
    is_refused: bool,
}

impl Stretch {
    /// Those of the `steps` of `program`, whose first inputs are so many `arguments`.
    pub fn all(
        program: &Program,
        places: &Places,
        steps: &[usize],
        arguments: usize,
    ) -> Result<Vec<Self>> {
        let Some(device @ Device::Cuda(ordinal)) = program.gpu() else { return Ok(Vec::new()) };
        let stays =
            |buffer: usize| places.offsets[buffer].is_some() || program.constant(buffer).is_some();
        let mut is_stable = Vec::from_iter((0..program.buffers.len()).map(stays));
        program.inputs[arguments..].iter().for_each(|state| is_stable[state.buffer] = true);
        let fits = |step: &Step| match &step.work {
            // These copy from the host.
            Work::Kernel(Kernel::Transfer | Kernel::GroupedMatMul(_)) => false,
            Work::Kernel(_) => {
                step.operands().all(|x| is_stable[x.buffer] && program.device(x.buffer) == device)
            }
            Work::Mark(_) => step.reads.iter().all(|x| is_stable[x.buffer]),
            _ => false,
        };
        let (mut all, mut start) = (Vec::new(), 0);
        for run in steps.chunk_by(|&a, &b| fits(&program.steps[a]) && fits(&program.steps[b])) {
            let calls =
                || run.iter().map(|&at| &program.steps[at]).filter(|step| step.kernel().is_some());
            if calls().count() >= FEWEST {
                let used = calls().flat_map(Step::operands).map(|x| x.buffer);
                let (within, mut buffers): (Vec<_>, Vec<_>) =
                    used.partition(|&buffer| places.offsets[buffer].is_some());
                buffers.extend(within.first());
                buffers.sort_unstable();
                buffers.dedup();
                let (steps, gpu) = (start..start + run.len(), Gpu::get(ordinal)?);
                all.push(Self {
                    steps,
                    buffers,
                    gpu,
                    addresses: Vec::new(),
                    graph: None,
                    is_refused: false,
                });
            }
            start += run.len();
        }
        Ok(all)
    }

    /// Launches its graph, which `launches` is captured for once two runs in a row have had the same
    /// `addresses`. Gives whether it did.
    ///
    /// # Safety
    /// `launches` must be safe to call, and the addresses must be those of its buffers.
    pub unsafe fn launch(
        &mut self,
        addresses: Vec<usize>,
        launches: impl FnOnce() -> Result<()>,
    ) -> Result<bool> {
        if addresses != self.addresses || !self.graph.as_ref().map_or(Ok(true), Graph::is_heard)? {
            (self.addresses, self.graph) = (addresses, None);
            return Ok(false);
        }
        if self.graph.is_none() && !self.is_refused {
            let captured = Graph::capture(self.gpu, launches);
            self.graph =
                captured.inspect_err(|error| self.gpu.distrust(GRAPHS, error.message())).ok();
            self.is_refused = self.graph.is_none();
        }
        // SAFETY: all lies where it did in the capture.
        self.graph.as_ref().map_or(Ok(false), |graph| unsafe { graph.launch() }.map(|()| true))
    }
}
