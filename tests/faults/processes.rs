//! Running a test again as each process of a job.

use std::env;
use std::process::{Command, Output};
use std::thread;

const MARK: &str = "SHARDWISE_TEST_IS_A_RANK";

/// Whether this process is one that a test started.
pub fn is_worker() -> bool {
    env::var_os(MARK).is_some()
}

/// Makes `command`, which is `env` or a launcher, run the calling test. A job that hangs is ended.
pub fn this_test(command: &[&str]) -> Command {
    let mut test = Command::new("timeout");
    test.args(["--kill-after=5", "100"]).args(command).arg(env::current_exe().unwrap());
    test.args([thread::current().name().unwrap(), "--exact", "--nocapture"]).env(MARK, "1");
    test
}

/// Runs the calling test as `ranks` processes under mpirun, with variables written as `A=1`.
pub fn mpirun(ranks: usize, variables: &[&str]) -> Printed {
    let ranks = ranks.to_string();
    let mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"];
    let on_this_host = ["--mca", "btl", "self,vader", "--mca", "pml", "ob1"];
    let command = [&mpirun[..], &on_this_host, &["-n", &ranks, "env"], variables].concat();
    this_test(&command).output().unwrap().into()
}

/// How one or several processes ended.
pub struct Printed {
    pub status: Option<i32>,
    pub text: String,
}

impl From<Output> for Printed {
    fn from(output: Output) -> Self {
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into();
        Self { status: output.status.code(), text }
    }
}

impl Printed {
    /// Asserts that the test ran, and passed, in so many processes.
    #[track_caller]
    pub fn passed_in(&self, processes: usize) {
        let passed = self.text.matches(" 1 passed").count();
        assert!(self.status == Some(0) && passed == processes, "{:?}\n{}", self.status, self.text);
    }

    /// Asserts that the job failed by itself, and said each of these things.
    #[track_caller]
    pub fn failed_saying(&self, all: &[&str]) {
        let failed = !matches!(self.status, Some(0 | 124));
        let said = all.iter().all(|words| self.text.contains(words));
        assert!(failed && said, "{:?}\n{}", self.status, self.text);
    }
}
