//! A call and one that takes its result, as one. That saves a pass over memory.

use super::merge::Around;
use crate::chain::{Chain, Link};
use crate::tape::{Operand, Step};
use crate::view::View;
use crate::{Binary, DType, Kernel};

/// Two pointwise calls, of which the second reads a result of the first.
pub(super) fn chain(around: &Around, steps @ [first, second]: [&Step; 2]) -> Option<Step> {
    let is_result = |x: &Operand| first.writes.iter().any(|out| out.buffer == x.buffer);
    second.reads.iter().any(is_result).then_some(())?;
    let chains = [as_chain(first)?, as_chain(second)?];
    // One of the two may have the other's elements in another shape.
    let shapes = steps.map(|step| &step.writes[0].view.shape);
    let shape = shapes.into_iter().find(|shape| {
        steps.iter().flat_map(|step| step.operands()).all(|x| reshaped(x, shape).is_some())
    })?;

    let (mut merged, mut reads) = (Chain::default(), Vec::new());
    // The operands and the results so far, with the places of their values.
    let (mut known, mut results) = (Vec::<(Operand, usize)>::new(), Vec::new());
    for (chain, step) in chains.iter().zip(steps) {
        let (mut places, mut operands) = (Vec::new(), step.reads.iter());
        for &(link, dtype) in &chain.values {
            if link != Link::Operand {
                places.push(merged.push(link.moved(&places), dtype));
                continue;
            }
            let operand = reshaped(operands.next()?, shape)?;
            places.push(match known.iter().find(|(other, _)| *other == operand) {
                Some(&(_, place)) => place,
                None if is_result(&operand) => return None,
                None => {
                    reads.push(operand.clone());
                    known.push((operand, merged.push(link, dtype)));
                    merged.values.len() - 1
                }
            });
        }
        for (out, &place) in step.writes.iter().zip(&chain.results) {
            known.push((reshaped(out, shape)?, places[place]));
            results.extend(known.last().filter(|_| !around.is_private(out.buffer, steps)).cloned());
        }
    }
    let writes;
    (writes, merged.results) = results.into_iter().unzip::<_, _, Vec<_>, _>();
    let fits = (1..=Chain::MOST_RESULTS).contains(&writes.len())
        && (1..=Chain::MOST_OPERANDS).contains(&reads.len())
        && merged.values.len() <= Chain::MOST_VALUES;
    fits.then(|| around.call(second, Kernel::Chain(merged.into()), &writes, &reads))?
}

/// `x` in `shape`, if it has that shape, is contiguous, or repeats one element.
fn reshaped(x: &Operand, shape: &[usize]) -> Option<Operand> {
    let (view, plain) = (&x.view, View::contiguous(shape, x.view.dtype));
    let is_dense = View { offset: 0, ..view.clone() }.is_plain();
    let strides = match () {
        () if view.numel() != plain.numel() => return None,
        () if is_dense => plain.strides.clone(),
        () if view.shape[..] == *shape => view.strides.clone(),
        () if view.extent() == view.offset + 1 => shape.iter().map(|_| 0).collect(),
        () => return None,
    };
    Some(Operand { buffer: x.buffer, view: View { strides, offset: view.offset, ..plain } })
}

/// What `step` computes, if it is pointwise, in `f32`, and fills its results from their starts.
fn as_chain(step: &Step) -> Option<Chain> {
    let is_float = |x: &Operand| x.view.dtype.accumulator() == DType::F32;
    let (kernel, out, mut chain) = (step.kernel()?, step.writes.first()?, Chain::default());
    let operands =
        Vec::from_iter(step.reads.iter().map(|x| chain.push(Link::Operand, x.view.dtype)));
    let link = match (kernel, &operands[..]) {
        (Kernel::Chain(chain), _) => return Some(Chain::clone(chain)),
        _ if !out.view.is_plain() || !step.reads.last().is_some_and(is_float) => return None,
        (Kernel::Copy, &[x]) if is_float(out) => Link::Cast(x),
        (&Kernel::Unary(op), &[x]) => Link::Unary(op, x),
        (&Kernel::Binary(op, None), &[a, b]) => Link::Binary(op, a, b),
        (&Kernel::Binary(Binary::Pow, Some(two)), &[a]) if two.to_f64() == 2.0 => {
            Link::Binary(Binary::Mul, a, a)
        }
        (&Kernel::Binary(op, Some(scalar)), &[a]) => {
            Link::Binary(op, a, chain.push(Link::Constant(scalar.to_f64() as f32), DType::F32))
        }
        (Kernel::Select, &[condition, a, b]) => Link::Select(condition, a, b),
        _ => return None,
    };
    chain.results = vec![chain.push(link, out.view.dtype)];
    Some(chain)
}

/// A residual sum, and the norm that takes it.
pub(super) fn add_norm(around: &Around, [first, second]: [&Step; 2]) -> Option<Step> {
    let (Kernel::Binary(Binary::Add, None), &Kernel::Norm(how)) =
        (first.kernel()?, second.kernel()?)
    else {
        return None;
    };
    let (x, weights) = second.reads.split_first()?;
    let [sum, a, b] =
        [&first.writes[0], &first.reads[0], &first.reads[1]].map(|it| reshaped(it, &x.view.shape));
    let sum = sum.filter(|sum| reshaped(x, &x.view.shape).as_ref() == Some(sum))?;
    let reads = [&[a?, b?], weights].concat();
    around.call(second, Kernel::AddNorm(how), &[second.writes[0].clone(), sum], &reads)
}
