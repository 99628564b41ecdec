//! A finished recording: its sums, and its forms for people.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use itertools::Itertools;
use shardwise_tensor::context::Phase;

use super::{CollectiveEvent, Event, OperatorEvent};
use crate::backend::Backend;
use crate::collective::Collective;

/// What one rank did during [`World::record`](crate::World::record).
///
/// [`table`](Self::table) and [`graph`](Self::graph) hold no times and no source lines, so they
/// are the same in every run and on every backend.
#[derive(Clone, Debug)]
pub struct Log {
    rank: usize,
    pub(crate) backend: Backend,
    events: Vec<Event>,
}

impl Log {
    pub(crate) fn new(rank: usize, backend: Backend, events: Vec<Event>) -> Self {
        Self { rank, backend, events }
    }

    /// The rank that was recorded.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Everything, in order.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The collectives, in the order in which they were started.
    pub fn collectives(&self) -> impl Iterator<Item = &CollectiveEvent> {
        self.events.iter().filter_map(|event| match event {
            Event::Collective(event) => Some(event),
            Event::Operator(_) => None,
        })
    }

    /// The operators, in order.
    pub fn operators(&self) -> impl Iterator<Item = &OperatorEvent> {
        self.events.iter().filter_map(|event| match event {
            Event::Operator(event) => Some(event),
            Event::Collective(_) => None,
        })
    }

    /// The number of collectives of one kind.
    pub fn count(&self, kind: Collective) -> usize {
        self.collectives().filter(|event| event.kind == kind).count()
    }

    /// The number of collectives.
    pub fn total(&self) -> usize {
        self.collectives().count()
    }

    /// The number of collectives of each kind that occurred, by name.
    pub fn counts(&self) -> BTreeMap<&'static str, usize> {
        self.collectives().map(|event| event.kind.name()).counts().into_iter().collect()
    }

    /// The bytes that this rank received. See [`CollectiveEvent::bytes`].
    pub fn bytes(&self) -> usize {
        self.collectives().fold(0, |total, event| total.saturating_add(event.bytes))
    }

    /// The floating-point operations of this rank.
    pub fn flops(&self) -> u128 {
        self.operators().map(|event| event.flops).sum()
    }

    /// A row for each module and pass, in order of appearance, and one of totals.
    ///
    /// ```text
    /// module  phase    operators  flops  bytes  collectives
    /// up      forward          1   4096      0
    /// down    forward          1   4096    256  1 all_reduce over tp (asked)
    /// total                    2   8192    256  1 all_reduce
    /// ```
    pub fn table(&self) -> String {
        let mut order = HashMap::new();
        let mut parts = Vec::<Vec<Event>>::new();
        for event in &self.events {
            let at = *order.entry((event.module(), event.phase())).or_insert_with(|| {
                parts.push(Vec::new());
                parts.len() - 1
            });
            parts[at].push(event.clone());
        }
        let header = ["module", "phase", "operators", "flops", "bytes", "collectives"];
        let mut rows = vec![header.map(String::from)];
        for events in parts {
            let part = Self { events, ..*self };
            let (module, phase) = heading(&part.events[0]);
            let kind = |e: &CollectiveEvent| format!("{} over {} ({})", e.kind, e.group, e.cause);
            rows.push(part.row(module, &phase.to_string(), kind));
        }
        rows.push(self.row("total", "", |event| event.kind.to_string()));

        let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
        let [a, b, c, d, e] = std::array::from_fn(width);
        let line = |[module, phase, operators, flops, bytes, kinds]: &[String; 6]| {
            let line = format!(
                "{module:a$}  {phase:b$}  {operators:>c$}  {flops:>d$}  {bytes:>e$}  {kinds}"
            );
            line.trim_end().to_owned() + "\n"
        };
        rows.iter().map(line).collect()
    }

    fn row(
        &self,
        module: &str,
        phase: &str,
        kind: impl Fn(&CollectiveEvent) -> String,
    ) -> [String; 6] {
        let kinds = self.collectives().map(kind).sorted().dedup_with_count();
        [
            module.to_owned(),
            phase.to_owned(),
            self.operators().count().to_string(),
            self.flops().to_string(),
            self.bytes().to_string(),
            kinds.map(|(count, kind)| format!("{count} {kind}")).join(", "),
        ]
    }

    /// Every event in order, under its module and pass. Collectives are starred.
    ///
    /// ```text
    /// down (forward)
    ///     linear(f32[8, 32] S(1), f32[8, 32] S(1)) -> f32[8, 8] P(sum)
    ///   * all_reduce(sum) f32[8, 8] over tp, 256 bytes, asked
    /// ```
    pub fn graph(&self) -> String {
        let mut text = String::new();
        for ((module, phase), events) in &self.events.iter().chunk_by(|event| heading(event)) {
            text += &format!("{module} ({phase})\n");
            for event in events {
                text += &match event {
                    Event::Operator(event) => format!("    {event}\n"),
                    Event::Collective(event) => format!("  * {event}\n"),
                };
            }
        }
        text
    }
}

fn heading(event: &Event) -> (&str, Phase) {
    (event.module().filter(|path| !path.is_empty()).unwrap_or("(top)"), event.phase())
}

/// The [`table`](Log::table).
impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.table())
    }
}

impl fmt::Display for OperatorEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({}) -> {}", self.name, self.inputs.iter().format(", "), self.output)
    }
}

impl fmt::Display for CollectiveEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.fmt(f)?;
        if let Some(op) = self.op {
            write!(f, "({op})")?;
        }
        if self.kind != Collective::Barrier {
            write!(f, " {}{:?}", self.dtype, self.shape)?;
        }
        if let Some(subject) = &self.subject {
            write!(f, " for {subject}")?;
        }
        write!(f, " over {}, {} bytes, {}", self.group, self.bytes, self.cause)
    }
}
