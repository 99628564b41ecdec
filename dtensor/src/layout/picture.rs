//! A drawing of a layout, for the terminal.

use std::collections::BTreeSet;
use std::ops::Range;

use itertools::Itertools;

use super::{Axes, Dim, Layout};

const MAX_ROWS: usize = 16;
const MAX_COLUMNS: usize = 8;
const MAX_RANKS_IN_A_CELL: usize = 4;

impl Layout {
    /// Draws the tensor as a grid in which each cell names the ranks that hold it. A `+` between
    /// ranks means that their pieces are still to be reduced.
    ///
    /// ```text
    ///  dim 0 \ dim 1   0..8  8..16
    ///                ┌──────┬───────┐
    ///           0..4 │  0   │   1   │
    ///                ├──────┼───────┤
    ///           4..8 │  2   │   3   │
    ///                └──────┴───────┘
    /// ```
    ///
    /// The grid shows two dims, those that are cut first, and at most 16 rows and 8 columns.
    pub fn picture(&self) -> String {
        let by_interest = (0..self.dims().len()).sorted_by_key(|&dim| self.dims()[dim].is_whole());
        let shown = by_interest.take(2).sorted().collect_vec();
        let (down, across) = match shown[..] {
            [down, across] => (Some(down), Some(across)),
            _ => (None, shown.first().copied()),
        };
        let (rows, columns) = (self.bands(down, MAX_ROWS), self.bands(across, MAX_COLUMNS));

        let mut holders = vec![vec![Vec::new(); columns.labels.len()]; rows.labels.len()];
        let sizes = self.mesh().sizes();
        for (at, &rank) in Axes::spanning(sizes).members(sizes, &[]).zip(self.mesh().ranks()) {
            if super::elements_at(self.dims(), &at) > 0 {
                for (row, column) in rows.held_at(&at).cartesian_product(columns.held_at(&at)) {
                    holders[row][column].push(rank);
                }
            }
        }
        let cells = holders.iter().map(|row| row.iter().map(|ranks| self.cell(ranks)).collect());
        let corner = shown.iter().map(|dim| format!("dim {dim}")).join(" \\ ");
        draw(&corner, &rows.labels, &columns.labels, &cells.collect_vec())
    }

    fn bands(&self, dim: Option<usize>, limit: usize) -> Bands {
        let (shown, dim) = (dim.is_some(), dim.map_or(Dim::whole(1), |at| self.dims()[at].clone()));
        let mut starts = BTreeSet::from([0]);
        for at in dim.axes().members(self.mesh().sizes(), &[]) {
            starts.extend(dim.runs_at(&at).iter().take(limit).map(|run| run.start));
        }
        // The last band takes in all that doesn't fit.
        let bounds = starts.into_iter().take(limit).chain([dim.size()]);
        let ranges = bounds.tuple_windows().map(|(start, end)| start..end).collect_vec();
        let label = |range| if shown { format!("{range:?}") } else { String::new() };
        let labels = ranges.iter().map(label).collect();
        Bands { dim, ranges, labels }
    }

    fn cell(&self, ranks: &[usize]) -> String {
        let between = if self.is_pending() && self.replica_axes().is_empty() { "+" } else { "," };
        match ranks {
            [] => "-".to_owned(),
            [first, second, .., last] if ranks.len() > MAX_RANKS_IN_A_CELL => {
                format!("{first}{between}{second}{between}…{between}{last}")
            }
            _ => ranks.iter().join(between),
        }
    }
}

/// The rows or the columns of the grid.
struct Bands {
    dim: Dim,
    ranges: Vec<Range<usize>>,
    labels: Vec<String>,
}

impl Bands {
    fn held_at(&self, at: &[usize]) -> impl Iterator<Item = usize> + Clone {
        let runs = self.dim.runs_at(at);
        self.ranges.iter().positions(move |band| {
            runs.iter().any(|run| run.start < band.end && band.start < run.end)
        })
    }
}

fn draw(corner: &str, rows: &[String], columns: &[String], cells: &[Vec<String>]) -> String {
    let width = |text: &str| text.chars().count();
    let margin = rows.iter().map(|label| width(label)).fold(width(corner), usize::max);
    let widest = |(column, label): (usize, &String)| {
        cells.iter().map(|row| width(&row[column])).fold(width(label), usize::max) + 2
    };
    let widths = columns.iter().enumerate().map(widest).collect_vec();
    let line = |label: &str, texts: &[String], bar: &str| {
        let inside = texts.iter().zip(&widths).map(|(text, width)| format!("{text:^width$}"));
        format!("{label:>margin$} {bar}{}{bar}", inside.format(bar)).trim_end().to_owned()
    };
    let rule = |left, middle, right| {
        let inside = widths.iter().map(|&width| "─".repeat(width));
        format!("{:margin$} {left}{}{right}", "", inside.format(middle))
    };
    let body = rows.iter().zip(cells).map(|(label, row)| line(label, row, "│"));
    let body = body.collect_vec().join(&format!("\n{}\n", rule("├", "┼", "┤")));
    [line(corner, columns, " "), rule("┌", "┬", "┐"), body, rule("└", "┴", "┘")].join("\n")
}
