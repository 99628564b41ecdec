//! GPU ranks under each launcher, and launches that cannot be served. All of it is on loopback.

use std::time::Duration;

use shardwise_mesh::{DeviceKind, Launch, LauncherKind, launch};
use shardwise_tensor::{Device, ErrorKind};

use crate::assert_fails;
use crate::nccl::{count, on_nccl};
use crate::processes::{Printed, by_hand, free_port, is_worker, launcher, mpirun, this_test};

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

/// The first attempt fails at its end, and leaves its addresses and ids in the store.
#[test]
#[ignore = "needs torchrun and tests/gpu/stand-in"]
fn torchruns_workers_meet_through_its_store_and_again_after_a_restart() {
    if !is_worker() {
        let printed = torchrun(&[], &["--max-restarts=1"]);
        assert!(printed.text.contains("the first attempt"), "{}", printed.text);
        return printed.passed_in(2);
    }
    assert_eq!(std::env::var("TORCHELASTIC_USE_AGENT_STORE").unwrap(), "True");
    count_twice_under(LauncherKind::Torchrun);
    assert!(launcher().job().ends_with(".1"), "the first attempt");
    let words = "CPU ranks cannot run under torchrun; start them with `mpirun -n 2`";
    assert_fails(launch(2, Ok), ErrorKind::Usage, words);
}

#[test]
#[ignore = "needs torchrun and tests/gpu/stand-in"]
fn rank_0_serves_the_store_when_torchrun_does_not_share_its_own() {
    if !is_worker() {
        return torchrun(&["TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"], &["--standalone"]).passed_in(2);
    }
    assert_eq!(std::env::var("TORCHELASTIC_USE_AGENT_STORE").unwrap(), "False");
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

/// It needs no GPU, since ranks meet before they look for one.
#[test]
fn a_process_with_another_token_is_refused_and_then_missed() {
    if !is_worker() {
        let processes = by_hand(2, &["SHARDWISE_TOKEN=token{rank}"]);
        return processes.iter().for_each(|process| process.passed_in(1));
    }
    let outcome = on_nccl(2).timeout(Duration::from_secs(3)).run(Ok);
    match launcher().rank() {
        0 => assert_fails(outcome, ErrorKind::Timeout, "waiting for rank 1 to launch"),
        _ => assert_fails(outcome, ErrorKind::Store, "SHARDWISE_TOKEN differs"),
    };
}
