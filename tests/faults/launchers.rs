//! GPU ranks under each launcher, and launches that cannot be served. All of it is on loopback.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, thread};

use shardwise_mesh::{DeviceKind, Launch, LauncherKind, launch};
use shardwise_tensor::{Device, ErrorKind};

use crate::nccl::{count, on_nccl};
use crate::processes::{Printed, by_hand, free_port, is_worker, launcher, mpirun, this_test};
use crate::{assert_fails, join};

fn torchrun(variables: &[&str], options: &[&str]) -> Printed {
    let port = format!("--master-port={}", free_port());
    let torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", &port];
    let command = [&["env"], variables, &torchrun, options, &["--no-python"]].concat();
    this_test(&command).output().unwrap().into()
}

/// Two launches in a row, with nothing said of the backend.
fn count_twice_under(kind: LauncherKind) {
    let (me, all) = (launcher(), Vec::from_iter(0..launcher().size()));
    assert_eq!(me.kind(), kind);
    for _ in 0..2 {
        let launch = Launch::new(all.len()).device(DeviceKind::Cuda);
        let counted = launch.run(|world| Ok((world.rank(), world.device(), count(&world, &all)?)));
        assert_eq!(
            counted.unwrap(),
            [(me.rank(), Device::Cuda(me.local_rank()), all.len() as f32)]
        );
    }
}

/// The first attempt fails at its end, and leaves its port in the store.
#[test]
#[ignore = "needs torchrun and tests/gpu/stand-in"]
fn torchruns_workers_meet_through_its_store_and_again_after_a_restart() {
    if !is_worker() {
        let printed = torchrun(&[], &["--max-restarts=1"]);
        assert!(printed.text.contains("the first attempt"), "{}", printed.text);
        return printed.passed_in(2);
    }
    assert_eq!(env::var("TORCHELASTIC_USE_AGENT_STORE").unwrap(), "True");
    count_twice_under(LauncherKind::Torchrun);
    assert!(env::var("TORCHELASTIC_RESTART_COUNT").unwrap() == "1", "the first attempt");
    let words = "CPU ranks cannot run under torchrun; start them with `mpirun -n 2`";
    assert_fails(launch(2, Ok), ErrorKind::Usage, words);
}

/// Rank 0 comes late, and rank 1 first finds a port in the store that leads to a mock.
#[test]
#[ignore = "needs torchrun and tests/gpu/stand-in"]
fn what_a_stranger_writes_in_torchruns_store_is_not_followed() {
    if !is_worker() {
        return torchrun(&[], &[]).passed_in(2);
    }
    let mock = TcpListener::bind("127.0.0.1:0").unwrap();
    mock.set_nonblocking(true).unwrap();
    if launcher().rank() == 0 {
        let blob = |bytes: &[u8]| [&(bytes.len() as u64).to_ne_bytes(), bytes].concat();
        let counter = format!("/shardwise/{}/epoch", launcher().job());
        let forged = [&mock.local_addr().unwrap().port().to_le_bytes()[..], &[0; 32]].concat();
        let validate = [&[0][..], &0x3C85_F7CE_u32.to_ne_bytes()].concat();
        let set = [vec![1], blob(format!("{counter}/1").as_bytes()), blob(&forged)].concat();
        let add = [vec![4], blob(counter.as_bytes()), 1_i64.to_ne_bytes().into()].concat();
        let port = env::var("MASTER_PORT").unwrap().parse().unwrap();
        let (mut store, mut epoch) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), [0; 8]);
        store.write_all(&[validate, set, add].concat()).unwrap();
        store.read_exact(&mut epoch).unwrap();
        assert_eq!(i64::from_ne_bytes(epoch), 1);
        thread::sleep(Duration::from_secs(1));
    }
    count_twice_under(LauncherKind::Torchrun);
    assert_eq!(mock.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
}

#[test]
#[ignore = "needs torchrun and tests/gpu/stand-in"]
fn rank_0_takes_the_port_when_torchrun_does_not_share_its_store() {
    if !is_worker() {
        return torchrun(&["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"], &["--standalone"]).passed_in(2);
    }
    assert_eq!(env::var("TORCHELASTIC_USE_AGENT_STORE").unwrap(), "False");
    count_twice_under(LauncherKind::Torchrun);
}

#[test]
#[ignore = "needs mpirun and tests/gpu/stand-in"]
fn gpu_ranks_run_under_mpirun() {
    if !is_worker() {
        return mpirun(3, &[&format!("MASTER_PORT={}", free_port())]).passed_in(3);
    }
    count_twice_under(LauncherKind::Mpirun);
}

/// The first job's rank 0 holds its port for as long as the second job runs.
#[test]
#[ignore = "needs MPICH and tests/gpu/stand-in"]
fn two_mpich_jobs_on_one_host_do_not_share_a_port() {
    if !is_worker() {
        let folder = tempfile::tempdir().unwrap();
        let job = |name: &str| {
            let mut command = this_test(&["mpiexec.mpich", "-n", "2"]);
            command.env("FOLDER", folder.path()).env("JOB", name);
            move || Printed::from(command.output().unwrap())
        };
        let (first, mut second) = (thread::spawn(job("first")), job("second"));
        let second = second();
        fs::write(folder.path().join("second has ended"), "").unwrap();
        return [second, first.join().unwrap()].iter().for_each(|job| job.passed_in(2));
    }
    let path = |name| PathBuf::from(env::var("FOLDER").unwrap()).join(name);
    let wait_for = |name| {
        while !path(name).exists() {
            thread::sleep(Duration::from_millis(10));
        }
    };
    match (&*env::var("JOB").unwrap(), launcher().rank()) {
        ("first", 0) => fs::write(path("first has begun"), "").unwrap(),
        ("first", _) => wait_for("second has ended"),
        _ => wait_for("first has begun"),
    }
    count_twice_under(LauncherKind::Mpirun);
}

#[test]
#[ignore = "needs MPICH"]
fn processes_that_are_not_told_the_size_of_their_job_refuse_to_run() {
    if !is_worker() {
        let output = this_test(&["mpiexec.mpich", "-pmi-port", "-n", "2"]).output();
        return Printed::from(output.unwrap()).passed_in(2);
    }
    for ranks in [1, 2] {
        assert_fails(launch(ranks, Ok), ErrorKind::Usage, "`mpiexec -pmi-port`");
    }
}

/// `script` gives the task a terminal, as `srun --pty` does, and `setsid` leaves it none.
#[test]
fn a_program_in_the_shell_of_a_slurm_step_is_a_job_of_its_own() {
    if !is_worker() {
        let step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=0 SLURM_PTY_PORT=40000";
        let task = format!("{step} SLURM_TASK_PID=$$ sh -c \"$PROGRAM\"; exit $?");
        let in_terminal = r#"PROGRAM="'$0' $*" script -qec "$TASK" /dev/null"#;
        let without = r#"PROGRAM="'$0' $*" IS_RANK=1 setsid -w sh -c "$TASK""#;
        for start in [in_terminal, without] {
            let output = this_test(&["sh", "-c", start]).env("TASK", &task).output();
            Printed::from(output.unwrap()).passed_in(1);
        }
        return;
    }
    match env::var_os("IS_RANK") {
        None => assert_eq!(launch(3, |world| Ok(world.rank())).unwrap(), [0, 1, 2]),
        Some(_) => drop(assert_fails(launch(3, Ok), ErrorKind::Usage, "srun started 8 processes")),
    }
}

/// No Slurm runs here: these are the variables that its manual says a step's tasks get.
#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn gpu_ranks_run_in_the_environment_of_srun() {
    if !is_worker() {
        let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={rank} \
                    SLURM_NODEID=0 SLURM_LOCALID={rank} SLURM_STEP_TASKS_PER_NODE=2 \
                    SLURM_STEP_NODELIST=localhost MASTER_ADDR=";
        let processes = by_hand(2, &Vec::from_iter(step.split_whitespace()));
        return processes.iter().for_each(|process| process.passed_in(1));
    }
    count_twice_under(LauncherKind::Srun);
}

#[test]
#[ignore = "needs tests/gpu/stand-in"]
fn processes_that_share_a_home_need_no_token_and_no_closure() {
    if !is_worker() {
        let home = tempfile::tempdir().unwrap();
        let processes =
            by_hand(3, &["SHARDWISE_TOKEN=", &format!("HOME={}", home.path().display())]);
        processes.iter().for_each(|process| process.passed_in(1));
        return assert!(home.path().join(".shardwise/token").exists());
    }
    join::serve_and_shut_down(&on_nccl(3), 3);
}

/// It needs no GPU, since ranks meet before they look for one.
#[test]
fn a_process_with_another_token_or_another_home_is_refused_and_then_missed() {
    if !is_worker() {
        let homes = tempfile::tempdir().unwrap();
        let home = format!("HOME={}/{{rank}}", homes.path().display());
        for token in ["SHARDWISE_TOKEN=token{rank}", "SHARDWISE_TOKEN="] {
            by_hand(2, &[token, &home]).iter().for_each(|process| process.passed_in(1));
        }
        return;
    }
    let outcome = on_nccl(2).timeout(Duration::from_secs(3)).run(Ok);
    let error = match launcher().rank() {
        0 => assert_fails(outcome, ErrorKind::Timeout, "waiting for rank 1 to launch"),
        _ => assert_fails(outcome, ErrorKind::Store, "refused this rank"),
    };
    assert!(error.message().contains("share no home folder need the same SHARDWISE_TOKEN"));
}
