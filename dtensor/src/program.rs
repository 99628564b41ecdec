//! A closure over distributed tensors, recorded so that it can be run again on other inputs.

use std::fmt;

use itertools::Itertools;
use shardwise_tensor::seam::program;
use shardwise_tensor::{Call, DType, Result, Tensor, ensure};

use crate::origin::Origin;
use crate::{DTensor, Layout, no_grad};

/// This rank's kernel calls and collectives for one closure. Running it takes no dispatch, rule or
/// plan, and all ranks must do it together.
///
/// It is a function of its inputs alone: weights keep the values that they had when it was
/// recorded, random draws repeat, and its results have no history.
pub struct Program {
    calls: program::Program,
    inputs: Vec<Form>,
    outputs: Vec<(Form, Origin)>,
}

/// All of a tensor but its piece.
type Form = (Layout, DType);

impl Program {
    /// Runs `body` on `inputs`, and gives its results and the program.
    #[track_caller]
    pub fn record(
        inputs: &[&DTensor],
        body: impl FnOnce(&[DTensor]) -> Result<Vec<DTensor>>,
    ) -> Result<(Vec<DTensor>, Self)> {
        let (forms, mut outputs) = (inputs.iter().map(|x| form(x)).collect_vec(), Vec::new());
        let (results, calls) = program::Program::record(&pieces(inputs), |given| {
            let known = inputs.iter().map(|x| (form(x), *x.origin())).collect_vec();
            let results = no_grad(|| body(&assemble(given, &known)))?;
            outputs = results.iter().map(|x| (form(x), *x.origin())).collect();
            Ok(results.iter().map(|result| result.local_tensor().clone()).collect())
        })?;
        Ok((assemble(results, &outputs), Self { calls, inputs: forms, outputs }))
    }

    /// Makes the calls again, on inputs of the same shapes, dtypes and layouts.
    #[track_caller]
    pub fn run(&self, inputs: &[&DTensor]) -> Result<Vec<DTensor>> {
        let _call = Call::enter("Program::run");
        for (input, recorded @ (layout, dtype)) in inputs.iter().zip(&self.inputs) {
            ensure!(form(input) == *recorded, "{input:?} was recorded as {dtype} {layout:?}");
        }
        let anew = |output: DTensor| {
            let beside = inputs.iter().filter(|input| input.mesh() == output.mesh());
            let origin = beside.map(|input| input.origin()).fold(*output.origin(), Origin::and);
            output.with_origin(origin)
        };
        Ok(assemble(self.calls.run(&pieces(inputs))?, &self.outputs)
            .into_iter()
            .map(anew)
            .collect())
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.calls.fmt(f)
    }
}

fn form(tensor: &DTensor) -> Form {
    (tensor.layout().clone(), tensor.dtype())
}

fn pieces<'a>(tensors: &[&'a DTensor]) -> Vec<&'a Tensor> {
    tensors.iter().map(|tensor| tensor.local_tensor()).collect()
}

fn assemble(pieces: Vec<Tensor>, forms: &[(Form, Origin)]) -> Vec<DTensor> {
    let tensor = |(piece, ((layout, dtype), origin)): (_, &(Form, Origin))| {
        DTensor::with_dtype(piece, layout.clone(), *dtype).with_origin(*origin)
    };
    pieces.into_iter().zip(forms).map(tensor).collect()
}
