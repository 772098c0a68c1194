"""Preparing a `DataLoader`'s workers for signals and for exact resumes."""

import copy
import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from treadle.randomness import derive, reseed


def with_patient_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy whose workers outlive a signal to the whole job, so that the loop can still save."""
    loader = copy.copy(loader)
    loader._iterator = None
    loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)
    return loader


def _start_worker(own_start: Callable[[int], None] | None, worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_exit_when_told, args=(os.getppid(),), daemon=True).start()
    if own_start is not None:
        own_start(worker)


def _exit_when_told(parent: int) -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(0)


def seed_each_pass(loader: DataLoader[Any]) -> Tensor | None:
    """Persistent workers are seeded only once. Make them follow the seed in the returned cell."""
    if not loader.persistent_workers:
        return None
    cell: Tensor = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
    loader.worker_init_fn = partial(_follow_seed, cell, loader.worker_init_fn)
    return cell


def _follow_seed(cell: Tensor, start: Callable[[int], None] | None, worker: int) -> None:
    if start is not None:
        start(worker)
    info = get_worker_info()
    assert info is not None
    original: Any = type(info.dataset)

    def seeded(dataset: Any) -> Any:
        reseed(derive(int(cell), worker))
        return original.__iter__(dataset)

    # Only this worker's own copy of the data set is changed.
    info.dataset.__class__ = type(original.__name__, (original,), {"__iter__": seeded})
