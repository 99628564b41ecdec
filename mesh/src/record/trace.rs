//! Logs as a Chrome trace, which Perfetto and `chrome://tracing` open.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};
use shardwise_tensor::{Call, Error, ErrorKind, Result, Tensor};

use super::{Event, Log};
use crate::group::abridged;
use crate::{Backend, Group, World};

impl Log {
    /// The logs of several ranks as one Chrome trace, with a track for each.
    pub fn chrome_trace<'a>(logs: impl IntoIterator<Item = &'a Log>) -> String {
        document(logs.into_iter().flat_map(Log::trace_events).collect())
    }

    /// Gathers every rank's log and writes one Chrome trace, on rank 0. All ranks call it, whether
    /// they are threads or processes. In a fake world, this rank writes its own.
    #[track_caller]
    pub fn write_chrome_trace(&self, world: &World, path: impl AsRef<Path>) -> Result<()> {
        let _call = Call::enter("write_chrome_trace");
        let events = match world.backend() {
            Backend::Fake => Some(self.trace_events()),
            _ => gather(&world.all(), &self.trace_events())?,
        };
        let Some(events) = events else { return Ok(()) };
        std::fs::write(&path, document(events)).map_err(|cause| Error::io(path, cause))
    }

    fn trace_events(&self) -> Vec<Value> {
        let (rank, name) = (self.rank, format!("rank {}", self.rank));
        let label =
            |name, args| json!({"ph": "M", "pid": 0, "tid": rank, "name": name, "args": args});
        let mut trace = vec![
            label("thread_name", json!({"name": name})),
            label("thread_sort_index", json!({"sort_index": rank})),
        ];
        // Slices of one track must nest, and collectives that overlap later events need not. Each
        // is drawn up to the start of the next event, and its whole length is an argument.
        let starts = self.events().iter().skip(1).map(|event| times(event).start);
        for (event, next) in self.events().iter().zip(starts.chain([Duration::MAX])) {
            let Range { start, end } = *times(event);
            let (name, category, call, mut args) = match event {
                Event::Operator(e) => {
                    let args = json!({"inputs": e.inputs, "output": e.output, "flops": e.flops});
                    (e.name, "operator", e.call, args)
                }
                Event::Collective(e) => {
                    let args = json!({
                        "group": &*e.group,
                        "ranks": format!("[{}]", abridged(&e.ranks)),
                        "backend": self.backend.to_string(),
                        "op": e.op.map(|op| op.to_string()),
                        "dtype": e.dtype.to_string(),
                        "shape": e.shape,
                        "bytes": e.bytes,
                        "cause": e.cause.to_string(),
                        "subject": e.subject.as_deref(),
                        "in_flight_ns": (end - start).as_nanos() as u64,
                    });
                    (e.kind.name(), "collective", e.call, args)
                }
            };
            args["module"] = json!(event.module());
            args["phase"] = json!(event.phase().to_string());
            args["call"] = json!(call.map(|call| call.to_string()));
            // Nanoseconds since the epoch, until `document` knows when the trace begins.
            let (ts, dur) = (start.as_nanos() as u64, (end.min(next) - start).as_nanos() as u64);
            trace.push(json!({
                "ph": "X", "pid": 0, "tid": rank, "name": name, "cat": category,
                "ts": ts, "dur": dur, "args": args,
            }));
        }
        trace
    }
}

fn times(event: &Event) -> &Range<Duration> {
    match event {
        Event::Operator(event) => &event.times,
        Event::Collective(event) => &event.times,
    }
}

/// The trace's text, with times in microseconds from its first event.
fn document(mut events: Vec<Value>) -> String {
    let origin = events.iter().filter_map(|event| event["ts"].as_u64()).min().unwrap_or(0);
    for event in &mut events {
        if let (Some(start), Some(length)) = (event["ts"].as_u64(), event["dur"].as_u64()) {
            event["ts"] = json!((start - origin) as f64 / 1e3);
            event["dur"] = json!(length as f64 / 1e3);
        }
    }
    json!({"traceEvents": events}).to_string()
}

/// All members' events, on the first member.
fn gather(group: &Group, events: &[Value]) -> Result<Option<Vec<Value>>> {
    let world = group.world();
    let text = json!(events).to_string().into_bytes();
    let length = text.len();
    let mine = Tensor::from_vec(vec![length as i64], &[1])?.to_device(world.device())?;
    let lengths = group.all_gather(&mine)?.wait()?;
    world.synchronize()?;
    let lengths = lengths.to_vec::<i64>()?.into_iter().map(|n| n as usize).collect_vec();

    let mine = Tensor::from_vec(text, &[length])?.to_device(world.device())?;
    let all = group.gather_uneven(&mine, &lengths, 0)?.wait()?;
    world.synchronize()?;
    let Some(all) = all else { return Ok(None) };
    let all = all.to_vec::<u8>()?;
    let lists = serde_json::Deserializer::from_slice(&all).into_iter::<Vec<Value>>();
    lists.flatten_ok().try_collect().map(Some).map_err(|cause| {
        Error::new(ErrorKind::Backend, format!("a rank's trace arrived damaged: {cause}"))
    })
}
