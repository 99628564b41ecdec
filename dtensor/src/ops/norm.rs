//! RMSNorm and LayerNorm: one kernel if the last dim is whole, else an exchange of statistics.

use shardwise_tensor::seam::fused;
use shardwise_tensor::{Call, Result, ensure};

use crate::{Backward, DTensor, Rule, Saved};

const PLAIN: Rule = Rule::new("...d,d->...d").whole("d");
const BIASED: Rule = Rule::new("...d,d,d->...d").whole("d");
const BACKWARD: Rule = Rule::new("...d,d,...d->...d,d").whole("d");

impl DTensor {
    /// `x / sqrt(mean(x²) + eps) * weight` over the last dim.
    #[track_caller]
    pub fn rms_norm(&self, weight: &DTensor, eps: f64) -> Result<DTensor> {
        let _call = Call::enter("rms_norm");
        self.scale_rows(weight, None, eps, false)
    }

    /// `(x - mean) / sqrt(variance + eps) * weight + bias` over the last dim.
    #[track_caller]
    pub fn layer_norm(
        &self,
        weight: &DTensor,
        bias: Option<&DTensor>,
        eps: f64,
    ) -> Result<DTensor> {
        let _call = Call::enter("layer_norm");
        self.scale_rows(weight, bias, eps, true)
    }

    fn scale_rows(
        &self,
        weight: &DTensor,
        bias: Option<&DTensor>,
        eps: f64,
        center: bool,
    ) -> Result<DTensor> {
        let (name, last) = (if center { "layer_norm" } else { "rms_norm" }, self.dim(-1)?);
        let inputs: Vec<&DTensor> = [self, weight].into_iter().chain(bias).collect();
        for other in &inputs[1..] {
            ensure!(
                other.shape() == &self.shape()[last..]
                    && other.dtype() == self.dtype()
                    && self.dtype().is_float(),
                "{name} of {} needs float weights of its dtype and last size, not {}",
                self.summary(),
                other.summary()
            );
        }
        if !self.layout().dims()[last].is_whole() {
            let x = self.implied_reduced()?.to_accumulator()?;
            let x = if center { x.centered(&[last])? } else { x };
            let scale = x.mul(&x)?.average(&[last])?.statistic()?.add(eps)?.rsqrt()?;
            let y = x.mul(scale)?.mul(weight)?;
            return bias.map_or(Ok(y.clone()), |bias| y.add(bias))?.to_dtype(self.dtype());
        }

        let operands = if bias.is_some() { BIASED } else { PLAIN }.align(name, &inputs)?;
        let piece = fused::norm(
            operands.piece(0),
            operands.piece(1),
            bias.map(|_| operands.piece(2)),
            eps,
            center,
        )?;
        let (y, backward) = (
            operands.output(piece)?.depending_on(eps.to_bits()),
            Backward::new(&inputs).taking_any_cut(),
        );
        if !backward.is_needed() {
            return Ok(y);
        }
        let (saved, biased) =
            ([0, 1].map(|input| Saved::new(&operands.inputs()[input])), bias.is_some());
        Ok(backward.attach_one(y, move |g| {
            let [x, weight] = Saved::load_all(saved)?;
            let operands = BACKWARD.align("norm_backward", &[&x, &weight, &g])?;
            let (dx, dweight) = fused::norm_backward(
                operands.piece(0),
                operands.piece(1),
                operands.piece(2),
                eps,
                center,
            )?;
            let [dx, dweight] = operands.outputs([dx, dweight])?;
            Ok(vec![Some(dx), Some(dweight), biased.then(|| g.sum_to(weight.shape())).transpose()?])
        }))
    }
}
