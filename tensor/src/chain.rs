//! Several pointwise operators as one, which passes over memory once.

use std::fmt;

use crate::{Binary, DType, Unary};

/// Values in an order in which each follows those that it takes. All are computed in `f32`, and each is
/// rounded to its own dtype, so a chain gives what its operators would give one by one.
#[derive(Clone, Default, PartialEq)]
pub struct Chain {
    pub(crate) values: Vec<(Link, DType)>,
    /// The places of the values that are written.
    pub(crate) results: Vec<usize>,
}

/// How a value comes of earlier ones, which it names by their places.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Link {
    /// It is the next operand.
    Operand,
    Constant(f32),
    Cast(usize),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
    Select(usize, usize, usize),
}

impl Chain {
    pub(crate) const MOST_OPERANDS: usize = 8;
    pub(crate) const MOST_RESULTS: usize = 4;
    pub(crate) const MOST_VALUES: usize = 32;

    /// Adds a value, and gives its place.
    pub(crate) fn push(&mut self, link: Link, dtype: DType) -> usize {
        self.values.push((link, dtype));
        self.values.len() - 1
    }

    pub(crate) fn operand_dtypes(&self) -> Vec<DType> {
        self.values.iter().filter(|value| value.0 == Link::Operand).map(|value| value.1).collect()
    }

    pub(crate) fn result_dtypes(&self) -> Vec<DType> {
        self.results.iter().map(|&place| self.values[place].1).collect()
    }
}

impl Link {
    /// The same, for earlier values that have moved to these `places`.
    pub fn moved(self, places: &[usize]) -> Self {
        match self {
            Self::Operand | Self::Constant(_) => self,
            Self::Cast(x) => Self::Cast(places[x]),
            Self::Unary(op, x) => Self::Unary(op, places[x]),
            Self::Binary(op, a, b) => Self::Binary(op, places[a], places[b]),
            Self::Select(condition, a, b) => Self::Select(places[condition], places[a], places[b]),
        }
    }
}

/// Its operators, in order.
impl fmt::Debug for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.values.iter().filter_map(|(link, dtype)| match link {
            Link::Operand | Link::Constant(_) => None,
            Link::Cast(_) => Some(dtype.to_string()),
            Link::Unary(op, _) => Some(op.to_string()),
            Link::Binary(op, ..) => Some(op.to_string()),
            Link::Select(..) => Some("select".into()),
        });
        f.write_str(&Vec::from_iter(names).join(", "))
    }
}
