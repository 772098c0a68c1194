"""Which devices a trainer uses, and which rank this process is."""

import os
import re
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from treadle.errors import ConfigurationError


@dataclass(frozen=True)
class Place:
    """One rank of a run."""

    rank: int = 0
    local_rank: int = 0
    node_rank: int = 0
    world_size: int = 1

    def environment(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.local_rank),
            "NODE_RANK": str(self.node_rank),
            "WORLD_SIZE": str(self.world_size),
        }


def launched_place() -> Place | None:
    """This process's place, if torchrun, SLURM's srun or the program itself has made the ranks."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, node = int(env["RANK"]), int(env.get("GROUP_RANK", env.get("NODE_RANK", 0)))
        return Place(rank, int(env.get("LOCAL_RANK", rank)), node, int(env["WORLD_SIZE"]))
    if int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1))) > 1 and _under_srun():
        tasks = int(env.get("SLURM_STEP_NUM_TASKS", env["SLURM_NTASKS"]))
        local, node = int(env.get("SLURM_LOCALID", 0)), int(env.get("SLURM_NODEID", 0))
        return Place(int(env["SLURM_PROCID"]), local, node, tasks)
    if dist.is_available() and dist.is_initialized():
        return Place(dist.get_rank(), dist.get_rank(), 0, dist.get_world_size())
    return None


def slurm_meeting_point() -> dict[str, str]:
    """Where a SLURM job's ranks meet: its first node, on a port that follows from the job's id."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
    if not nodes:
        return {}
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]
    port = 15000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10000
    return {"MASTER_ADDR": first, "MASTER_PORT": str(port)}


def _under_srun() -> bool:
    """A batch script has SLURM's variables too, though it is one process."""
    in_batch_script = "SLURM_STEP_ID" not in os.environ and "SLURM_JOB_PARTITION" in os.environ
    return "SLURM_PROCID" in os.environ and not in_batch_script


def choose_devices(accelerator: str, devices: Any) -> list[torch.device]:
    """The devices of this node."""
    if accelerator not in ("auto", "cpu", "cuda", "gpu"):
        raise ConfigurationError(f"accelerator={accelerator!r}: give 'auto', 'cpu' or 'cuda'.")
    if isinstance(devices, str) and re.fullmatch(r"-?\d+|(\d+, ?)+\d*", devices):
        numbers = [int(part) for part in devices.split(",") if part.strip()]
        devices = numbers if "," in devices else numbers[0]
    everything = devices in ("auto", None, -1)
    counted = type(devices) is int and devices > 0
    listed = isinstance(devices, list | tuple) and {type(index) for index in devices} == {int}
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.device_count()):
        if not everything and not counted:
            raise ConfigurationError(f"devices={devices!r}: on the CPU, give a number of ranks.")
        return [torch.device("cpu")] * (devices if counted else 1)
    if not (everything or counted or listed):
        raise ConfigurationError(f"devices={devices!r}: give a count, a list of GPUs or 'auto'.")
    present = torch.cuda.device_count()
    indices = range(max(present, 1) if everything else devices) if not listed else devices
    if not all(0 <= index < present for index in indices):
        raise ConfigurationError(
            f"GPU(s) {list(indices)} were asked for, but this process sees {present}. Ask for "
            "fewer, check CUDA_VISIBLE_DEVICES, or use accelerator='cpu'."
        )
    return [torch.device("cuda", index) for index in indices]
