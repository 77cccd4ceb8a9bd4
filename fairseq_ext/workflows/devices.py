"""The machine of a run: its devices, and how to start its ranks alone, under torchrun or under Slurm."""

import math
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fairseq_ext.nn.ops.products import has_bf16_units
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.processes import usable_threads

_TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--no-python")


@dataclass(frozen=True)
class Devices:
    ranks: int  # on all machines
    leader: bool = True  # whether this process is the one that goes on to average and score
    launcher: tuple[str, ...] = ()  # the words before fairseq-train
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Machine:
    devices: Devices
    gpus: int  # that train, on all machines
    threads: int  # of this process
    bf16: bool = False  # whether the GPUs, or else the CPU, compute in bfloat16

    @property
    def device(self) -> str:
        """The torch device on which this process validates and decodes."""
        return "cuda" if self.gpus else "cpu"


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
    step = 16 * int(env["SLURM_JOB_ID"]) + int(env.get("SLURM_STEP_ID", 0))  # Steps may share a node.
    port = env.get("MASTER_PORT") or str(15000 + step % 15000)
    if tasks == nodes and gpus > 1:  # Each node has one task, which starts a rank for each GPU.
        place = (f"--nnodes={nodes}", f"--node-rank={task}", f"--master-addr={host}", f"--master-port={port}")
        return Devices(nodes * gpus, task == 0, (*_TORCHRUN, f"--nproc-per-node={gpus}", *place))
    local = int(env["SLURM_LOCALID"]) % max(gpus, 1)  # A task that is bound to a GPU sees only that one.
    variables = {
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "WORLD_SIZE": tasks,
        "RANK": task,
        "LOCAL_RANK": local,
    }
    return Devices(tasks, task == 0, environment={name: str(value) for name, value in variables.items()})


def find(gpus: int, wanted: int | None, env: Mapping[str, str] = os.environ, threads: int = 1) -> Devices:
    """The ranks for a machine with `gpus` GPUs. On a machine with none, `wanted` ranks share the `threads`."""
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
        if ranks == 1:
            return Devices(1)
        environment = {} if gpus else {"OMP_NUM_THREADS": str(max(threads // ranks, 1))}
        return Devices(ranks, True, (*_TORCHRUN, f"--nproc-per-node={ranks}", *here), environment)
    if wanted not in (None, devices.ranks):
        raise UserError(f"--devices {wanted} contradicts the launcher's {devices.ranks} ranks; drop it")
    return devices


def probe(cpu: bool, wanted: int | None) -> Machine:
    """Look at this machine and its launcher. `cpu` is --cpu, and `wanted` is --devices."""
    gpus = 0 if cpu else torch.cuda.device_count()
    devices = find(gpus, wanted, threads=(threads := usable_threads()))
    bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if gpus else has_bf16_units()
    return Machine(devices, devices.ranks if gpus else 0, threads, bf16)


def accumulation(tokens_per_update: int, ranks: int, max_tokens: int) -> tuple[int, int]:
    """(--max-tokens, --update-freq) that give these tokens per update without a batch above `max_tokens`."""
    update_freq = math.ceil(tokens_per_update / (ranks * max_tokens))
    return tokens_per_update // (ranks * update_freq), update_freq
