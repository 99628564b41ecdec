//! The sizes of a shared all-gather or reduce-scatter, without the routes that values would take.
//!
//! A dry run of a large mesh would spend its time on routes: one for each member and tensor of each
//! collective. Shape-only pieces need only each member's total, and every layer has the same ones.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};

use shardwise_mesh::seam::rank_of;

use super::routes::fingerprint;
use crate::layout::{Axes, Layout};
use crate::lock;

/// The most answers that a rank keeps.
const KEPT: usize = 16;

#[derive(Default)]
struct Answers(Mutex<HashMap<u64, Arc<[usize]>>>);

/// For each member of the group over `axes`, the elements that it holds both before and after
/// these changes of layout: what it gives to an all-gather, or gets from a reduce-scatter.
pub(super) fn counts(legs: &[(&Layout, &Layout)], axes: Axes) -> Arc<[usize]> {
    let (sizes, here) = (legs[0].0.mesh().sizes(), legs[0].0.here());
    let question = (fingerprint(legs.iter().copied()), axes, sizes, here);
    let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(question);
    let staying = |(from, to): &(&Layout, &Layout), at: &[usize]| -> usize {
        to.dims().iter().zip(from.dims()).map(|(new, old)| new.shared_with(old, at)).product()
    };
    let answers = rank_of(legs[0].0.mesh().world()).shared::<Answers>();
    let mut known = lock(&answers.0);
    if known.len() == KEPT && !known.contains_key(&key) {
        known.clear();
    }
    let total = |at: [usize; _]| legs.iter().map(|leg| staying(leg, &at)).sum();
    known.entry(key).or_insert_with(|| axes.members(sizes, here).map(total).collect()).clone()
}
