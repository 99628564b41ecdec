//! Running a test again as each process of a job.

use std::env;
use std::process::{self, Command, Output};
use std::thread;

use shardwise_mesh::Launcher;

const MARK: &str = "SHARDWISE_TEST_IS_A_RANK";

/// Whether this process is one that a test started.
pub fn is_worker() -> bool {
    env::var_os(MARK).is_some()
}

pub fn launcher() -> Launcher {
    Launcher::detect().unwrap().unwrap()
}

pub fn signal_self(signal: &str) {
    Command::new("sh").args(["-c", &format!("kill {signal} {}", process::id())]).status().unwrap();
}

/// Makes `command`, which is `env` or a launcher, run the calling test. A job that hangs is ended.
pub fn this_test(command: &[&str]) -> Command {
    let mut test = Command::new("timeout");
    test.args(["--kill-after=5", "100"]).args(command).arg(env::current_exe().unwrap());
    test.args([thread::current().name().unwrap(), "--exact", "--nocapture", "--include-ignored"]);
    // Without a token, ranks would make one in the home folder.
    test.env(MARK, "1").env("SHARDWISE_TOKEN", "a-token-for-tests");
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

/// Runs the calling test as `ranks` processes with no launcher to stop them. In a variable,
/// `{rank}` is each one's rank.
#[cfg(feature = "cuda")]
pub fn by_hand(ranks: usize, variables: &[&str]) -> Vec<Printed> {
    let job = format!(
        "env RANK={{rank}} LOCAL_RANK={{rank}} WORLD_SIZE={ranks} LOCAL_WORLD_SIZE={ranks} \
         MASTER_ADDR=127.0.0.1 MASTER_PORT={}",
        free_port()
    );
    let command = |rank: usize| {
        let words = job.split(' ').chain(variables.iter().copied());
        let words = Vec::from_iter(words.map(|word| word.replace("{rank}", &rank.to_string())));
        this_test(&Vec::from_iter(words.iter().map(String::as_str)))
    };
    thread::scope(|scope| {
        let run = |mut command: Command| scope.spawn(move || command.output().unwrap().into());
        let running = Vec::from_iter((0..ranks).map(command).map(run));
        running.into_iter().map(|process| process.join().unwrap()).collect()
    })
}

#[cfg(feature = "cuda")]
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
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
