//! What a failing job tells `tracing`.

use std::sync::Mutex;

use shardwise_mesh::launch;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::alone;

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Lines;

impl Subscriber for Lines {
    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            line += &format!(" {field}={value:?}");
        });
        LINES.lock().unwrap().push(line);
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_launch_its_collectives_and_a_failed_wait_are_logged() {
    alone(&[], || {
        tracing::subscriber::set_global_default(Lines).unwrap();
        let result = launch(2, |world| match world.rank() {
            0 => world.all().barrier()?.wait(),
            _ => Ok(()),
        });
        assert!(result.is_err());
        let lines = LINES.lock().unwrap();
        for start in [
            "DEBUG message=launching ranks=2 backend=threads",
            "TRACE message=group \"world\" [0, 1]: barrier at tests/faults/logging.rs",
            "WARN message=rank 1 returned without joining",
        ] {
            assert!(
                lines.iter().any(|line| line.starts_with(start)),
                "{start} is not in {lines:?}"
            );
        }
    });
}
