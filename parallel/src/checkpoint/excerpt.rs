//! The part of an index that one rank needs. With a whole index on each, a job's memory would grow
//! as the square of its ranks.

use std::collections::HashMap;

use itertools::Itertools;

use super::index::{self, Index, Piece, Runs};

/// What a rank holds of each tensor that it loads.
pub(super) type Needs = Vec<(String, Vec<Runs>)>;

/// For each rank, an index of the pieces that it reads from. All tensors must be in `whole`.
pub(super) fn cut<'a>(whole: &Index, needs: impl Iterator<Item = &'a Needs>) -> Vec<Index> {
    let mut catalogues = HashMap::new();
    let excerpt = |needs: &'a Needs| {
        let mut excerpt = Index::new();
        for (name, wanted) in needs {
            let stored = &whole.tensors[name];
            let catalogue = catalogues.entry(name).or_insert_with(|| Catalogue::of(&stored.pieces));
            let stored = stored.with(catalogue.meeting(wanted).cloned());
            for Piece { file, .. } in &stored.pieces {
                excerpt.files.entry(file.clone()).or_insert_with(|| whole.files[file].clone());
            }
            excerpt.tensors.insert(name.clone(), stored);
        }
        excerpt
    };
    needs.map(excerpt).collect()
}

/// A tensor's pieces by their first rows, each with the furthest row that any so far has reached.
struct Catalogue<'a>(Vec<(&'a Piece, usize)>);

impl<'a> Catalogue<'a> {
    fn of(pieces: &'a [Piece]) -> Self {
        let sorted = pieces.iter().sorted_by_key(|piece| index::rows(&piece.runs).start);
        let reaches = sorted.scan(0, |reach, piece| {
            *reach = index::rows(&piece.runs).end.max(*reach);
            Some((piece, *reach))
        });
        Self(reaches.collect())
    }

    fn meeting(&self, wanted: &[Runs]) -> impl Iterator<Item = &'a Piece> {
        let rows = if index::numel(wanted) == 0 { 0..0 } else { index::rows(wanted) };
        let first = self.0.partition_point(|&(_, reach)| reach <= rows.start);
        (self.0[first..].iter().map(|&(piece, _)| piece))
            .take_while(move |piece| index::rows(&piece.runs).start < rows.end)
            .filter(move |piece| index::meet(&piece.runs, wanted))
    }
}
