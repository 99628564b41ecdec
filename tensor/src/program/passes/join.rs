//! Calls of one kind that share an operand, as one. That saves a launch, which is what small calls cost.

use super::merge::{Around, commute};
use crate::tape::Step;
use crate::{DType, Kernel};

/// The most elements for which a pair of calls is better off in one launch than with a tuned kernel each.
const SMALL: usize = 1 << 16;

pub(super) fn siblings(around: &Around, [first, second]: [&Step; 2]) -> Option<Step> {
    let (kernel, reads) =
        match (first.kernel()?, &first.reads[..], second.kernel()?, &second.reads[..]) {
            (Kernel::MatMul | Kernel::SiblingMatMul, [a, ..], Kernel::MatMul, [same, b])
                if a == same && a.view.dtype != DType::F64 =>
            {
                (Kernel::SiblingMatMul, first.reads.iter().chain([b]).collect())
            }
            (
                Kernel::Rope { inverse },
                [x, cos, sin],
                Kernel::Rope { inverse: same },
                [y, tables @ ..],
            ) if inverse == same
                && tables.iter().eq([cos, sin])
                && x.view.numel() + y.view.numel() <= SMALL =>
            {
                (Kernel::Rope { inverse: *inverse }, vec![x, y, cos, sin])
            }
            (Kernel::Scatter { dim }, [ids, x], Kernel::Scatter { dim: along }, [same, y])
                if dim == along && ids == same && (1..=SMALL / 2).contains(&ids.view.numel()) =>
            {
                (Kernel::Scatter { dim: *dim }, vec![ids, x, y])
            }
            _ => return None,
        };
    let (writes, reads) =
        ([&first.writes[..], &second.writes].concat(), Vec::from_iter(reads.into_iter().cloned()));
    let has_work = writes.iter().all(|out| out.view.numel() > 0);
    (has_work && commute(first, second)).then(|| around.call(first, kernel, &writes, &reads))?
}
