"""Which ranks train, and how to start ours: on one machine, under torchrun, or under Slurm."""

import math
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from fairseq_ext.utils.errors import UserError

_TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--no-python")


@dataclass(frozen=True)
class Devices:
    ranks: int  # on all machines
    leader: bool = True  # whether this process is the one that goes on to average and score
    launcher: tuple[str, ...] = ()  # goes before fairseq-train
    environment: dict[str, str] = field(default_factory=dict)


def _first_host(nodes: str) -> str:
    try:
        return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError):
        raise UserError(
            f"scontrol cannot list the nodes {nodes}; set MASTER_ADDR to the first of them"
        ) from None


def _slurm(env: Mapping[str, str], gpus: int) -> Devices:
    tasks, nodes, task = (
        int(env[name]) for name in ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "SLURM_PROCID")
    )
    host = env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"])
    step = 16 * int(env["SLURM_JOB_ID"]) + int(env.get("SLURM_STEP_ID", 0))  # steps may share a node
    port = env.get("MASTER_PORT") or str(15000 + step % 15000)
    if tasks == nodes and gpus > 1:  # one task a node, which starts a rank for each of its GPUs
        place = (f"--nnodes={nodes}", f"--node-rank={task}", f"--master-addr={host}", f"--master-port={port}")
        return Devices(nodes * gpus, task == 0, (*_TORCHRUN, f"--nproc-per-node={gpus}", *place))
    local = int(env["SLURM_LOCALID"]) % max(gpus, 1)  # a task that is bound to a GPU sees only that one
    variables = {
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "WORLD_SIZE": tasks,
        "RANK": task,
        "LOCAL_RANK": local,
    }
    return Devices(tasks, task == 0, environment={name: str(value) for name, value in variables.items()})


def find(gpus: int, wanted: int | None, env: Mapping[str, str] = os.environ) -> Devices:
    """`gpus` are those of this machine. Without any, `wanted` ranks share its cores."""
    if "RANK" in env and "WORLD_SIZE" in env:
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in env]:
            raise UserError(f"RANK and WORLD_SIZE are set, but not {missing[0]}; set it, or unset them")
        devices = Devices(int(env["WORLD_SIZE"]), int(env["RANK"]) == 0)
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        devices = _slurm(env, gpus)
    else:
        ranks = wanted or max(gpus, 1)
        if 0 < gpus < ranks:
            raise UserError(
                f"--devices {ranks}, but this machine has {gpus} GPUs; use torchrun or Slurm for more"
            )
        here = ("--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost")
        return Devices(ranks, launcher=(*_TORCHRUN, f"--nproc-per-node={ranks}", *here) if ranks > 1 else ())
    if wanted not in (None, devices.ranks):
        raise UserError(f"--devices {wanted} contradicts the launcher's {devices.ranks} ranks; drop it")
    return devices


def accumulation(tokens_per_update: int, ranks: int, max_tokens: int) -> tuple[int, int]:
    """(--max-tokens, --update-freq) that give these tokens per update without a batch above `max_tokens`."""
    update_freq = math.ceil(tokens_per_update / (ranks * max_tokens))
    return tokens_per_update // (ranks * update_freq), update_freq
