"""Running a command, alone or as each rank of a job, until a deadline."""

import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

Variables = Mapping[str, str]


class Failure(Exception):
    """Its text is all that is known of what went wrong."""


def together(
    command: Sequence[object], each: Sequence[Variables], deadline: float, victim: int | None = None
) -> str:
    """Runs the command with each set of variables, and gives the first one's output.

    All must succeed but the victim, which kills itself.
    """
    words = [str(word) for word in command]
    if time.monotonic() >= deadline:
        raise Failure("no time was left to start it")
    with ExitStack() as stack:
        running = []
        for variables in each:
            out, err = (
                stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in "12"
            )
            env = {**os.environ, **variables}
            process = subprocess.Popen(
                words, stdout=out, stderr=err, env=env, start_new_session=True
            )
            stack.callback(end, process)
            running.append((process, out, err))

        outputs, faults = [], []
        for rank, (process, out, err) in enumerate(running):
            try:
                status = process.wait(max(deadline - time.monotonic(), 0))
                wanted = -signal.SIGKILL if rank == victim else 0
                fault = None if status == wanted else f"ended with status {status}"
            except subprocess.TimeoutExpired:
                end(process)
                fault = "ran out of time"
            out.seek(0)
            err.seek(0)
            outputs.append(out.read())
            if fault:
                faults.append(
                    f"$ {' '.join(words)}\n{outputs[-1]}{err.read()}process {rank} {fault}"
                )
    if faults:
        raise Failure("\n".join(faults))
    return outputs[0]


def end(process: "subprocess.Popen[bytes]") -> None:
    """Ends a process that has its own group, with all that it started."""
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def nccl_ranks(ranks: int, gpus: int) -> list[Variables]:
    """The variables of each process of a job on this host."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "SHARDWISE_TOKEN": secrets.token_hex(16),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_DEBUG": "WARN",
        # Standard output is for the report.
        "NCCL_DEBUG_FILE": "/dev/stderr",
    }
    each = [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
    if ranks > gpus:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        for rank, variables in enumerate(each):
            variables |= {
                "NCCL_HOSTID": f"rank{rank}",
                "NCCL_NET": "Socket",
                "NCCL_IB_DISABLE": "1",
            }
    return list(each)
