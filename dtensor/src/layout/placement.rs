//! Placements: what one mesh axis does to a tensor, as values and as text.

use std::fmt;
use std::str::FromStr;

use shardwise_mesh::DeviceMesh;
use shardwise_tensor::{Error, Reduction, Result, ensure, usage};

/// What one mesh axis does to a tensor.
///
/// | text | meaning |
/// |---|---|
/// | `R` | every rank along the axis holds the same values |
/// | `S(1)` | the axis cuts dim 1; several axes on one dim cut it in mesh order |
/// | `S(0,unit=64)` | blocks of 64 stay whole |
/// | `S(0,groups=3)` | the dim is 3 packed parts, and each is cut |
/// | `S(0,after=tp)` | the axis cuts what `tp` left |
/// | `P(sum)` | the value is the sum (or `max`, `min`, `product`) of the ranks' pieces |
///
/// ```
/// # use shardwise_dtensor::{Placement, Shard};
/// assert_eq!("Shard(0)".parse::<Placement>()?, Placement::shard(0));
/// assert_eq!(Placement::from(Shard::new(0).unit(64)).to_string(), "S(0,unit=64)");
/// # Ok::<(), shardwise_tensor::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Placement {
    /// Every rank along the axis holds the same values.
    Replicate,
    /// The axis cuts a dim.
    Shard(Shard),
    /// The value is the reduction of the ranks' pieces, which is still to be carried out.
    Partial(Reduction),
}

impl Placement {
    /// A pending sum.
    pub const SUM: Placement = Placement::Partial(Reduction::Sum);

    /// Cuts `dim` into pieces of ⌈n/k⌉; the last may be short or empty. `-1` is the last dim.
    pub const fn shard(dim: isize) -> Self {
        Placement::Shard(Shard::new(dim))
    }

    /// Reads a list such as `S(0),R` or `[Shard(0), Replicate()]`.
    pub fn parse_list(text: &str) -> Result<Vec<Placement>> {
        let text = text.trim();
        let list = [('[', ']'), ('(', ')')]
            .iter()
            .find_map(|&(open, close)| text.strip_prefix(open)?.strip_suffix(close))
            .unwrap_or(text);
        let mut depth = 0_i64;
        let separates = |letter| {
            depth += i64::from(letter == '(') - i64::from(letter == ')');
            letter == ',' && depth == 0
        };
        list.trim_end().split_terminator(separates).map(str::parse).collect()
    }
}

/// The details of [`Placement::Shard`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shard {
    pub(crate) dim: isize,
    pub(crate) groups: usize,
    pub(crate) unit: usize,
    pub(crate) after: Option<String>,
}

impl Shard {
    /// Cuts `dim`. A negative dim counts from the end.
    pub const fn new(dim: isize) -> Self {
        Self { dim, groups: 1, unit: 1, after: None }
    }

    /// Keeps blocks of `unit` indices whole, such as attention heads.
    #[must_use]
    pub fn unit(self, unit: usize) -> Self {
        Self { unit, ..self }
    }

    /// Treats the dim as `groups` packed parts and cuts each, as a fused QKV projection needs.
    #[must_use]
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Cuts what `axis` left, even if that axis comes later in the mesh. Unless this placement
    /// has a `unit` or `groups` of its own, it takes those of `axis`.
    #[must_use]
    pub fn after(self, axis: impl Into<String>) -> Self {
        Self { after: Some(axis.into()), ..self }
    }

    /// The dim that is cut.
    pub fn dim(&self) -> isize {
        self.dim
    }

    /// Whether the cut has neither a `unit` nor `groups`.
    pub fn is_plain(&self) -> bool {
        self.groups == 1 && self.unit == 1
    }

    fn parse(arguments: &str) -> Option<Self> {
        let mut arguments = arguments.split(',').map(str::trim);
        let first = arguments.next()?;
        let dim = first.split_once('=').filter(|(key, _)| key.trim() == "dim");
        let mut shard = Self::new(dim.map_or(first, |(_, dim)| dim.trim()).parse().ok()?);
        let mut seen = Vec::new();
        for argument in arguments {
            let (key, value) = argument.split_once('=')?;
            let (key, value) = (key.trim(), value.trim());
            shard = match key {
                _ if seen.contains(&key) => return None,
                "unit" => shard.unit(value.parse().ok()?),
                "groups" => shard.groups(value.parse().ok()?),
                "after" => shard.after(value.trim_matches(['"', '\''])),
                _ => return None,
            };
            seen.push(key);
        }
        Some(shard)
    }
}

impl From<Shard> for Placement {
    fn from(shard: Shard) -> Self {
        Placement::Shard(shard)
    }
}

impl FromStr for Placement {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let word_end = text.find(|letter: char| !letter.is_ascii_alphabetic());
        let (word, rest) = text.split_at(word_end.unwrap_or(text.len()));
        let rest = rest.trim();
        let inside = rest.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        let arguments = inside.unwrap_or(rest).trim();
        let placement = match word.to_ascii_lowercase().as_str() {
            "r" | "replicate" => arguments.is_empty().then_some(Placement::Replicate),
            "s" | "shard" => Shard::parse(arguments).map(Placement::Shard),
            "p" | "partial" => {
                match arguments.trim_matches(['"', '\'']).to_ascii_lowercase().as_str() {
                    "" | "sum" => Some(Reduction::Sum),
                    "max" => Some(Reduction::Max),
                    "min" => Some(Reduction::Min),
                    "product" => Some(Reduction::Product),
                    _ => None,
                }
                .map(Placement::Partial)
            }
            _ => None,
        };
        placement.ok_or_else(|| {
            usage!(
                "{text:?} is not a placement; write R, P(sum), P(max), P(min), P(product) or \
                 S(dim), which may add unit=N, groups=N and after=AXIS"
            )
        })
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Placement::Replicate => f.write_str("R"),
            Placement::Partial(reduction) => write!(f, "P({reduction})"),
            Placement::Shard(Shard { dim, groups, unit, after }) => {
                write!(f, "S({dim}")?;
                for (key, value) in [("groups", groups), ("unit", unit)] {
                    if *value != 1 {
                        write!(f, ",{key}={value}")?;
                    }
                }
                if let Some(axis) = after {
                    write!(f, ",after={axis}")?;
                }
                f.write_str(")")
            }
        }
    }
}

/// Ways to give a placement for each axis of a mesh.
///
/// | value | meaning |
/// |---|---|
/// | `[Placement::shard(0), Placement::Replicate]` | one for each axis, in the mesh's order |
/// | `"S(0),R"` | the same as text |
/// | `[("dp", Placement::shard(0))]` | by name; the other axes are replicated |
/// | `Placement::Replicate` | the same on every axis |
pub trait Placements {
    /// The placement of each axis of `mesh`, in order.
    fn on(self, mesh: &DeviceMesh) -> Result<Vec<Placement>>;
}

impl Placements for Vec<Placement> {
    fn on(self, mesh: &DeviceMesh) -> Result<Vec<Placement>> {
        let (given, axes) = (self.len(), mesh.sizes().len());
        ensure!(
            given == axes,
            "mesh {mesh} needs one placement for each of its axes: {axes}, not {given}"
        );
        Ok(self)
    }
}

impl Placements for &[Placement] {
    fn on(self, mesh: &DeviceMesh) -> Result<Vec<Placement>> {
        self.to_vec().on(mesh)
    }
}

impl Placements for &Vec<Placement> {
    fn on(self, mesh: &DeviceMesh) -> Result<Vec<Placement>> {
        self.clone().on(mesh)
    }
}

impl<const N: usize> Placements for [Placement; N] {
    fn on(self, mesh: &DeviceMesh) -> Result<Vec<Placement>> {
        Vec::from(self).on(mesh)
    }
}

impl Placements for &str {
    fn on(self, mesh: &DeviceMesh) -> Result<Vec<Placement>> {
        Placement::parse_list(self)?.on(mesh)
    }
}

impl Placements for &String {
    fn on(self, mesh: &DeviceMesh) -> Result<Vec<Placement>> {
        self.as_str().on(mesh)
    }
}

impl Placements for Placement {
    fn on(self, mesh: &DeviceMesh) -> Result<Vec<Placement>> {
        Ok(vec![self; mesh.sizes().len()])
    }
}

impl<const N: usize> Placements for [(&str, Placement); N] {
    fn on(self, mesh: &DeviceMesh) -> Result<Vec<Placement>> {
        let mut all = Placement::Replicate.on(mesh)?;
        for (axis, placement) in by_index(mesh, self)? {
            all[axis] = placement;
        }
        Ok(all)
    }
}

/// Turns the names of axes into their indices. Each axis may be named once.
pub(super) fn by_index(
    mesh: &DeviceMesh,
    named: impl IntoIterator<Item = (impl AsRef<str>, Placement)>,
) -> Result<Vec<(usize, Placement)>> {
    let mut found: Vec<(usize, Placement)> = Vec::new();
    for (name, placement) in named {
        let (name, axis) = (name.as_ref(), mesh.axis(name.as_ref())?);
        ensure!(found.iter().all(|(seen, _)| *seen != axis), "axis {name:?} has two placements");
        found.push((axis, placement));
    }
    Ok(found)
}
