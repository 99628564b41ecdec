//! Logs as a Chrome trace, which Perfetto and `chrome://tracing` open.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use itertools::Itertools;
use serde_json::{Value, json};
use shardwise_tensor::{Call, Error, ErrorKind, Result};

use crate::members::abridged;
use crate::record::{Event, Log};
use crate::world::{Exchange, World};

impl Log {
    /// The logs of several ranks as one Chrome trace, with a track for each.
    pub fn chrome_trace<'a>(logs: impl IntoIterator<Item = &'a Log>) -> String {
        let logs = logs.into_iter().collect_vec();
        let origin = logs.iter().filter_map(|log| log.start()).min().unwrap_or_default();
        document(logs.iter().map(|log| log.track(origin)).join(""))
    }

    /// Gathers every rank's log and writes one Chrome trace, on rank 0. All ranks call it, whether
    /// they are threads or processes. In a fake world, this rank writes its own.
    #[track_caller]
    pub fn write_chrome_trace(&self, world: &World, path: impl AsRef<Path>) -> Result<()> {
        let _call = Call::enter("write_chrome_trace");
        let exchange = Exchange::new(world.all())?;
        // A rank with no events has no start to offer.
        let start = self.start().map_or(usize::MAX, |start| start.as_nanos() as usize);
        let origin = exchange.all_gather(&[start])?.into_iter().min().unwrap_or(0);
        let tracks =
            exchange.gather(self.track(Duration::from_nanos(origin as u64)).into_bytes())?;
        if tracks.is_empty() {
            return Ok(());
        }
        let tracks = String::from_utf8(tracks.concat()).map_err(|cause| {
            Error::new(ErrorKind::Backend, format!("a rank's trace arrived damaged: {cause}"))
        })?;
        std::fs::write(&path, document(tracks)).map_err(|cause| Error::io(path, cause))
    }

    fn start(&self) -> Option<Duration> {
        self.events().iter().map(|event| times(event).start).min()
    }

    /// This rank's events, timed from `origin`, each followed by a comma. They become text one by
    /// one, since a tree of them all would take many times the memory.
    fn track(&self, origin: Duration) -> String {
        let (rank, mut track) = (self.rank(), String::new());
        let mut push = |event: Value| track.extend([&event.to_string(), ","]);
        let label =
            |name, args| json!({"ph": "M", "pid": 0, "tid": rank, "name": name, "args": args});
        push(label("thread_name", json!({"name": format!("rank {rank}")})));
        push(label("thread_sort_index", json!({"sort_index": rank})));
        // Slices of one track must nest, and collectives that overlap later events need not. Each
        // is drawn up to the start of the next event, and its whole length is an argument.
        let starts = self.events().iter().skip(1).map(|event| times(event).start);
        for (event, next) in self.events().iter().zip(starts.chain([Duration::MAX])) {
            let Range { start, end } = *times(event);
            let (name, category, call, mut args) = match event {
                Event::Operator(e) => {
                    // A `Value` holds no integer past 64 bits.
                    let flops = u64::try_from(e.flops).map_or(json!(e.flops as f64), Value::from);
                    let args = json!({"inputs": e.inputs, "output": e.output, "flops": flops});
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
            let [ts, dur] =
                [start - origin, end.min(next) - start].map(|time| time.as_nanos() as f64 / 1e3);
            push(json!({
                "ph": "X", "pid": 0, "tid": rank, "name": name, "cat": category,
                "ts": ts, "dur": dur, "args": args,
            }));
        }
        track
    }
}

fn times(event: &Event) -> &Range<Duration> {
    match event {
        Event::Operator(event) => &event.times,
        Event::Collective(event) => &event.times,
    }
}

fn document(mut tracks: String) -> String {
    tracks.pop();
    tracks.insert_str(0, r#"{"traceEvents":["#);
    tracks + "]}"
}
