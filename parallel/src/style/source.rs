//! The built-in styles print as the Rust that makes them.

use std::fmt;

use itertools::Itertools;
use shardwise_dtensor::{Placement, Shard};

/// The expression for a placement.
pub(crate) fn of(placement: &Placement) -> String {
    match placement {
        Placement::Replicate => "Placement::Replicate".into(),
        Placement::Shard(shard) if *shard == Shard::new(shard.dim()) => {
            format!("Placement::shard({})", shard.dim())
        }
        _ => format!("{:?}.parse::<Placement>()?", placement.to_string()),
    }
}

/// The same for a list in which some are left out.
pub(super) fn of_each(placements: &[Option<Placement>]) -> String {
    let one = |it: &Option<_>| it.as_ref().map_or("None".into(), |it| format!("Some({})", of(it)));
    format!("[{}]", placements.iter().map(one).format(", "))
}

/// Writes `style::new()`, and a call for each of the `options` that is set.
pub(crate) fn write<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    style: &str,
    options: [(&str, Option<String>); N],
) -> fmt::Result {
    write!(f, "{style}::new()")?;
    let mut set = options.into_iter().filter_map(|(name, value)| Some((name, value?)));
    set.try_for_each(|(name, value)| write!(f, ".{name}({value})"))
}
