"""Giving each run devices of its own: GPUs, or on a machine without any, CPU slots."""

import hashlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from treadle.errors import TreadleError
from treadle_flows import settings
from treadle_flows.runs.locks import try_lock
from treadle_tasks.orchestration.stage_tasks import log

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_POLL_SECONDS = 0.2

NO_GPUS = {_VISIBLE: ""}


class UnmeetableError(TreadleError):
    """This worker can never run the request."""


@dataclass(frozen=True)
class Claim:
    """Devices held by one run."""

    locks: list[int]
    environment: dict[str, str]


@dataclass(frozen=True)
class Devices:
    """What this process can see."""

    are_gpus: bool
    lock_files: dict[str, Path]
    """By each device's name, as CUDA_VISIBLE_DEVICES takes it."""

    def __len__(self) -> int:
        return len(self.lock_files)

    def __str__(self) -> str:
        kind = "GPU" if self.are_gpus else "CPU slot"
        return f"{len(self)} {kind}{'' if len(self) == 1 else 's'}"

    def check(self, accelerator: str, count: int) -> None:
        """Refuse a request that no amount of waiting would meet."""
        if accelerator in ("gpu", "cuda") and not self.are_gpus:
            raise UnmeetableError(
                f"The run needs a GPU, and this worker sees none. Check nvidia-smi and {_VISIBLE} "
                "there, or set resources.accelerator to cpu."
            )
        if count > len(self):
            raise UnmeetableError(
                f"The run needs {count} devices, and this worker has {self}. Lower "
                "resources.devices, or use resources.nodes to spread it over several workers."
            )

    @contextmanager
    def claim(self, count: int) -> Iterator[Claim]:
        """Wait for `count` devices and hold them: all of them or none."""
        files = list(self.lock_files.values())
        queue = files[0].with_name(hashlib.sha256(repr(files).encode()).hexdigest()[:16])
        with ExitStack() as held:
            # Only the head of the queue looks for devices, so small runs cannot starve a large one.
            with ExitStack() as waiting:
                while (place := try_lock(queue)) is None:
                    time.sleep(_POLL_SECONDS)
                waiting.callback(os.close, place)
                if (locks := self._try_to_lock(count)) is None:
                    log(f"Waiting for {count} of this worker's {self}.")
                while locks is None:
                    time.sleep(_POLL_SECONDS)
                    locks = self._try_to_lock(count)
                for lock in locks.values():
                    held.callback(os.close, lock)
            names = ",".join(locks)
            log(f"Took {'GPU' if self.are_gpus else 'CPU slot'} {names}.")
            environment = {"TREADLE_DEVICES": names} | ({_VISIBLE: names} if self.are_gpus else {})
            yield Claim(list(locks.values()), environment)

    def _try_to_lock(self, count: int) -> dict[str, int] | None:
        locks = {}
        for name, path in self.lock_files.items():
            if (lock := try_lock(path)) is not None:
                locks[name] = lock
            if len(locks) == count:
                return locks
        for lock in locks.values():
            os.close(lock)
        return None


def visible() -> Devices:
    """This process's GPUs, found without CUDA; if it has none, its worker's CPU slots."""
    uuids = _gpu_uuids()
    listed = os.environ.get(_VISIBLE, ",".join(uuids.values())).split(",")
    names = [name.strip() for name in listed]
    # As CUDA does, ignore everything from the first entry that names no device.
    names = names[: next((at for at, name in enumerate(names) if name in ("", "-1")), None)]
    if not names:
        folder = settings.worker_folder() / ".treadle/slots"
        return Devices(False, {str(at): folder / str(at) for at in range(settings.cpu_slots())})
    folder = Path(tempfile.gettempdir(), "treadle-gpus")  # One for all workers on the machine.
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o1777)
    return Devices(True, {name: folder / uuids.get(name, name).replace("/", "-") for name in names})


def _gpu_uuids() -> dict[str, str]:
    if shutil.which("nvidia-smi") is None:
        return {}
    query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    rows = [line.partition(", ") for line in done.stdout.splitlines() if done.returncode == 0]
    return {index: uuid for index, _, uuid in rows}
