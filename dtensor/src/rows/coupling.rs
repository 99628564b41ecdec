//! Whether an operator keeps a batch's rows apart, by how it differs between the batch and a part.

use itertools::Itertools;

use crate::layout::Shape;
use crate::origin::Rows;

/// What a step does, as far as the comparison goes.
pub(crate) enum Event {
    /// An operator, with the shape of its result.
    Operator(&'static str, Shape),
    /// Something that the last result depends on, and that must not depend on the rows.
    Argument(u64),
    /// The same for the values of a tensor from the host, unless it has rows itself.
    Values(Shape, u64),
    /// Where the last result starts in its input along a dim, and its size there.
    Part { start: usize, size: usize },
}

/// The operators that add up along a dim that their result lacks.
const SUMS: [&str; 4] = ["sum", "linear", "matmul", "scatter"];

/// The rows of a micro-batch, and those of its batch.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub part: usize,
    pub whole: usize,
}

impl Event {
    /// Whether the two can be the same call.
    pub(super) fn is_like(&self, other: &Event) -> bool {
        match (self, other) {
            (Self::Operator(a, x), Self::Operator(b, y)) => a == b && x.len() == y.len(),
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }

    /// How the result depends on the rows, given the same event of the `whole` batch, or `None` if this
    /// couples them. `inputs` are an operator's; any other event has its result as the only one.
    pub(super) fn judge(&self, whole: &Event, inputs: &[Rows], sizes: Sizes) -> Option<Rows> {
        let so_far = inputs.iter().copied().max().unwrap_or_default();
        let is_right = match (self, whole) {
            _ if matches!(so_far, Rows::Coupled(_)) => true,
            (Self::Operator(name, part), Self::Operator(_, whole)) => {
                return result(name, [part, whole], inputs, sizes);
            }
            (Self::Argument(part), Self::Argument(whole)) => part == whole,
            (Self::Values(shape, part), Self::Values(other, whole)) => {
                shape != other || part == whole
            }
            (&Self::Part { start, size }, &Self::Part { start: whole, size: other }) => {
                match so_far {
                    // Only whole copies of the rows may be taken, as after `cat`.
                    Rows::Singly { unit, .. } if size != other => {
                        start.is_multiple_of(sizes.part * unit)
                            && start * sizes.whole == whole * sizes.part
                    }
                    _ => start == whole,
                }
            }
            _ => false,
        };
        is_right.then_some(so_far)
    }
}

fn result(name: &str, [part, whole]: [&Shape; 2], inputs: &[Rows], sizes: Sizes) -> Option<Rows> {
    let so_far = inputs.iter().copied().fold(Rows::NotAtAll, Rows::max);
    let Some(dim) = (0..part.len()).filter(|&dim| part[dim] != whole[dim]).at_most_one().ok()?
    else {
        return match so_far {
            Rows::AsSum => keeps_sums(name, inputs).then_some(so_far),
            Rows::Singly { .. } => SUMS.contains(&name).then_some(Rows::AsSum),
            _ => Some(so_far),
        };
    };
    let within: usize = part[dim + 1..].iter().product();
    let unit_of =
        |rows: &Rows| if let Rows::Singly { unit, .. } = rows { Some(*unit) } else { None };
    let unit = match so_far {
        Rows::AsSum => return None,
        Rows::Singly { stride, .. } if name == "reshape" && within > 0 => {
            Some(stride / within).filter(|_| stride.is_multiple_of(within))?
        }
        Rows::Singly { .. } => inputs.iter().filter_map(unit_of).all_equal_value().ok()?,
        _ => part[dim] / sizes.part,
    };
    let grows = part[dim].saturating_mul(sizes.whole) == whole[dim].saturating_mul(sizes.part);
    (grows && part[dim].is_multiple_of(sizes.part * unit))
        .then_some(Rows::Singly { unit, stride: unit * within })
}

/// Whether the operator `name` is linear in those of its `inputs` that are sums over the rows.
fn keeps_sums(name: &str, inputs: &[Rows]) -> bool {
    let is_sum = |rows: &Rows| *rows == Rows::AsSum;
    let alone = inputs.iter().filter(|rows| **rows > Rows::NotAtAll).count() == 1;
    match name {
        "add" | "sub" | "cat" => {
            (inputs.len() > 1 || name == "cat")
                && inputs.iter().all(|rows| is_sum(rows) || *rows == Rows::Zero)
        }
        "div" => alone && is_sum(&inputs[0]),
        "mul" | "neg" | "reshape" | "permute" | "narrow" | "expand" => alone,
        _ => alone && SUMS.contains(&name),
    }
}
