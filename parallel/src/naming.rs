//! Lists of parameters, which ranks may have in different orders, as from a `HashMap`.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use shardwise_tensor::context::{self, Guard};

use crate::Param;
use crate::source::fingerprint;

/// `params` in the order of their names, each once, with a label for [`subject`].
///
/// Those that share a name stay as they were listed. On one mesh their labels tell which was made
/// first, so ranks that list them differently get a mismatch.
pub(crate) fn by_name<'a>(params: impl IntoIterator<Item = &'a Param>) -> Vec<(String, &'a Param)> {
    let params = params.into_iter().unique_by(|param| param.id());
    let sorted = params.sorted_by_key(|param| param.name());
    let mut all = sorted.map(|param| (param.name().to_owned(), param)).collect_vec();
    for namesakes in all.chunk_by_mut(|a, b| a.0 == b.0).filter(|all| all.len() > 1) {
        let mut counts = HashMap::new();
        for (label, param) in namesakes.iter_mut().sorted_by_key(|(_, param)| param.serial()) {
            let mesh = param.layout().mesh().clone();
            let count = counts.entry((mesh.shape().to_string(), mesh.ranks()[0])).or_insert(0);
            *count += 1;
            if *count > 1 {
                *label = format!("{label} (number {count})");
            }
        }
    }
    all
}

/// Says that the collectives which follow are for all of `names`, in this order.
pub(crate) fn subject<'a>(names: impl IntoIterator<Item = &'a str>) -> Guard<Option<Arc<str>>> {
    let names = names.into_iter().collect_vec();
    let all = names.join(", ");
    context::subject(match names[..] {
        [first, _, _, _, ..] => {
            let (more, mark) = (names.len() - 1, fingerprint(all.bytes()) as u32);
            format!("{first} and {more} more (#{mark:08x})")
        }
        _ => all,
    })
}
