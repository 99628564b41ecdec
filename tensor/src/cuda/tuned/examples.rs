//! What each tuned kernel is tried on: a few small cases that take several blocks, and end within one.

use std::cell::Cell;

use super::Tuned;
use crate::DType::{BF16, F16, F32};
use crate::seam::fused::{self, AdamWStep, AdamWUpdate, Attention, Draw, RandomKey};
use crate::{Binary, DType, Device, Distribution, Result, Tensor, Unary};

/// The same operands on every run. They are made on the host.
struct Operands {
    device: Device,
    dtype: DType,
    drawn: Cell<u64>,
}

impl Operands {
    fn uniform(&self, shape: &[usize], low: f64, high: f64, dtype: DType) -> Result<Tensor> {
        let key = RandomKey { seed: 0, stream: self.drawn.replace(self.drawn.get() + 1) };
        let offsets = vec![(0..shape.iter().product::<usize>() as u64).collect()];
        let values = fused::random(
            Draw { distribution: Distribution::Uniform { low, high }, key, offsets },
            F32,
            Device::Cpu,
        )?;
        values.to_dtype(dtype)?.reshape(shape)?.to_device(self.device)
    }

    fn floats(&self, shape: &[usize]) -> Result<Tensor> {
        self.uniform(shape, -2.0, 2.0, self.dtype)
    }

    fn wide(&self, shape: &[usize]) -> Result<Tensor> {
        self.uniform(shape, 0.1, 1.0, F32)
    }

    /// From -1 up to `size`.
    fn ids(&self, count: usize, size: usize) -> Result<Tensor> {
        self.uniform(&[count], -1.9, size as f64, DType::I64)
    }

    fn listed(&self, values: impl Iterator<Item = i64>) -> Result<Tensor> {
        let values: Vec<_> = values.collect();
        Tensor::from_slice(&values, &[values.len()])?.to_device(self.device)
    }

    /// Queries, keys, values and a gradient, and a window that leaves the first query nothing.
    fn heads(&self, [queries, keys, size]: [usize; 3]) -> Result<([Tensor; 4], Attention)> {
        let past = (keys - queries) as i64;
        let bounds = |offset: i64| (0..queries as i64).map(move |query| past + query + offset);
        let how = Attention {
            starts: Some(self.listed(bounds(-139))?),
            ends: Some(self.listed(std::iter::once(0).chain(bounds(1).skip(1)))?),
            ..Attention::new(1.5 / (size as f64).sqrt(), 2)
        };
        let (q, kv) = ([1, 2, queries, size], [1, 1, keys, size]);
        Ok(([self.floats(&q)?, self.floats(&kv)?, self.floats(&kv)?, self.floats(&q)?], how))
    }
}

/// The results of operators that use `kernel` for `dtype`, if it may be used.
pub(super) fn results(kernel: Tuned, dtype: DType, device: Device) -> Result<Vec<Tensor>> {
    let make = Operands { device, dtype, drawn: Cell::new(0) };
    let gapped = || make.floats(&[3, 23, 80])?.narrow(2, 8, 72);
    Ok(match kernel {
        Tuned::Copy => {
            vec![gapped()?.contiguous()?, make.floats(&[5, 1])?.expand(&[5, 16])?.contiguous()?]
        }
        Tuned::Transpose => vec![make.floats(&[2, 72, 80])?.transpose(1, 2)?.contiguous()?],
        Tuned::Cast => {
            let x = gapped()?;
            vec![x.to_dtype(F32)?, x.to_dtype(BF16)?, x.to_dtype(F16)?]
        }
        Tuned::Fill => vec![Tensor::full(&[4200], -0.3, dtype, device)?],
        Tuned::Unary => {
            let x = make.floats(&[2, 40])?;
            let each = Unary::ALL.iter().map(|&op| x.unary(op));
            each.chain([gapped()?.unary(Unary::Silu)]).collect::<Result<_>>()?
        }
        Tuned::Binary => {
            let (a, b) = (make.floats(&[2, 40])?, make.floats(&[40])?);
            let each = Binary::ALL.iter().map(|&op| a.binary(op, &b));
            let scaled = gapped()?.binary(Binary::Mul, &make.floats(&[23, 1])?);
            each.chain([scaled, a.binary_scalar(Binary::Sub, 0.3.into())]).collect::<Result<_>>()?
        }
        Tuned::Gather => vec![gapped()?.index_select(1, &make.ids(31, 23)?)?],
        Tuned::Scatter => {
            let mut room = make.floats(&[3, 50, 72])?;
            fused::index_copy(&mut room, 1, &make.listed((0..23).map(|i| 2 * i - 1))?, &gapped()?)?;
            vec![room]
        }
        Tuned::IndexAdd => {
            vec![make.wide(&[19, 136])?.index_add(
                0,
                &make.ids(150, 19)?,
                &make.floats(&[150, 136])?,
            )?]
        }
        Tuned::LogSumExp => vec![make.floats(&[3, 9001])?.logsumexp()?],
        Tuned::Softmax => {
            let x = make.floats(&[3, 1001])?;
            vec![x.softmax(false)?, x.softmax(true)?]
        }
        Tuned::CrossEntropyGrad => {
            let (x, target) = (make.floats(&[3, 9001])?, make.ids(3, 9001)?);
            let (lse, scale) = (make.wide(&[3, 1])?, make.wide(&[3, 1])?);
            vec![fused::cross_entropy_grad(&x, &lse, &target, &scale, 0.9, 0.01)?]
        }
        Tuned::Norm => {
            let (x, weight) = (make.floats(&[3, 1001])?, make.floats(&[1001])?);
            vec![
                fused::norm(&x, &weight, None, 1e-5, false)?,
                fused::norm(&x, &weight, Some(&weight), 1e-5, true)?,
            ]
        }
        Tuned::NormGrad => {
            let (x, grad) = (make.floats(&[37, 264])?, make.floats(&[37, 264])?);
            let weight = make.floats(&[264])?;
            let [rms, layer] =
                [false, true].map(|center| fused::norm_backward(&x, &weight, &grad, 1e-5, center));
            [rms?, layer?].into_iter().flat_map(<[_; 2]>::from).collect()
        }
        Tuned::Rope => {
            let x = make.floats(&[2, 23, 3, 48])?.transpose(1, 2)?;
            let (cos, sin) = (make.wide(&[23, 24])?, make.wide(&[23, 24])?);
            vec![fused::rope(&x, &cos, &sin, false)?, fused::rope(&x, &cos, &sin, true)?]
        }
        Tuned::SumOfSquares => {
            vec![fused::sum_of_squares(&[&make.floats(&[17_003])?, &make.floats(&[5])?], F32)?]
        }
        Tuned::AdamW => {
            let tensors = |len| {
                Result::<_>::Ok((
                    [make.wide(&[len])?, make.wide(&[len])?, make.wide(&[len])?],
                    make.floats(&[len])?,
                ))
            };
            let mut all = [tensors(17_003)?, tensors(5)?];
            let mut rounded = all.each_ref().map(|(_, grad)| grad.clone());
            let updates =
                all.iter_mut().zip(&mut rounded).zip(0..).map(|(((state, grad), rounded), row)| {
                    let (state, rounded) = (state.each_mut(), Some(rounded));
                    AdamWUpdate { state, rounded, grad, row }
                });
            let numbers =
                Tensor::from_slice(&[0.1, 0.2, 1.0, 0.5, 0.1, 0.2, 2.0, 0.5_f64], &[2, 4])?;
            let step = AdamWStep { betas: [0.9, 0.95], eps: 1e-3, numbers };
            fused::adamw(&mut updates.collect::<Vec<_>>(), &step)?;
            all.into_iter().flat_map(|(state, _)| state).chain(rounded).collect()
        }
        Tuned::Attention(head) | Tuned::Decode(head) => {
            let sizes = match kernel {
                Tuned::Decode(_) => [[2, 200, head], [9, 70, head - 8]],
                _ => [[133, 200, head], [17, 17, head - 8]],
            };
            let attend = |sizes| {
                make.heads(sizes).and_then(|([q, k, v, _], how)| fused::attention(&q, &k, &v, &how))
            };
            [attend(sizes[0])?, attend(sizes[1])?].into_iter().flat_map(<[_; 2]>::from).collect()
        }
        Tuned::AttentionGrad(head) => {
            let ([q, k, v, grad], how) = make.heads([133, 200, head])?;
            let (out, lse) = fused::attention(&q, &k, &v, &how)?;
            <[_; 3]>::from(fused::attention_backward(&q, &k, &v, &out, &lse, &grad, &how)?).into()
        }
    })
}
