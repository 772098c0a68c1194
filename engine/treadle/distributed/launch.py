"""Running a job on every rank. The calling process is one of them, so its model is trained too."""

import atexit
import dataclasses
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from treadle.distributed.placement import Place, slurm_meeting_point
from treadle.distributed.processes import RankProcesses
from treadle.distributed.strategy import Strategy
from treadle.errors import ConfigurationError

_Result = TypeVar("_Result")
_LAUNCH_NUMBERS = count()


def on_every_rank(strategy: Strategy, job: Callable[[], _Result]) -> _Result:
    if strategy.name == "single" or strategy.connected:
        return job()
    if not strategy.starts_own_ranks:
        _join_launched(strategy)
        return job()
    if strategy.num_nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ConfigurationError(
            "num_nodes above 1 needs a launcher. Start the script with torchrun or srun, or set "
            "MASTER_ADDR, MASTER_PORT and NODE_RANK on each node."
        )
    first, ranks = strategy.place, len(strategy.devices)
    threads = max(1, torch.get_num_threads() // ranks)
    with tempfile.TemporaryDirectory(prefix="treadle-ranks-") as folder:
        # On one node the ranks meet in a file, so nothing listens for the network.
        meeting: Callable[[], Any] = partial(_file_store, folder, ranks)
        if strategy.num_nodes > 1:
            meeting = partial(_network_store, next(_LAUNCH_NUMBERS))
        as_rank = partial(_as_rank, strategy, job, meeting, threads)
        places = [
            dataclasses.replace(first, rank=first.rank + local, local_rank=local)
            for local in range(1, ranks)
        ]
        others = RankProcesses(Path(folder), {p.rank: partial(as_rank, p) for p in places})
        failed, excepthook = True, sys.excepthook
        try:
            with others.supervised():
                result = as_rank(first)
            failed = False
            return result
        finally:
            strategy.disconnect(failed=failed)
            sys.excepthook = excepthook  # Connecting made it prefix each line with the rank.


def _as_rank(
    strategy: Strategy,
    job: Callable[[], _Result],
    meeting: Callable[[], Any],
    threads: int,
    place: Place,
) -> _Result:
    environment = place.environment()
    if strategy.num_nodes == 1 and "GLOO_SOCKET_IFNAME" not in os.environ:
        names = [name for _, name in socket.if_nameindex() if name.startswith("lo")]
        environment.update({"GLOO_SOCKET_IFNAME": names[0]} if names else {})
    strategy.place, threads_before = place, torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with _environment(environment):
            strategy.connect(meeting())
            result = job()
            strategy.barrier()
            return result
    finally:
        torch.set_num_threads(threads_before)


def _file_store(folder: str, ranks: int) -> Any:
    return dist.FileStore(str(Path(folder, "meeting")), ranks)  # type: ignore[attr-defined]


def _network_store(launch: int) -> Any:
    """Each call of the trainer has its own keys, or a quick node would read the last call's."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.PrefixStore(f"launch{launch}", _tcp_store(address, port, os.environ["RANK"]))  # type: ignore[attr-defined]


@cache
def _tcp_store(address: str, port: int, rank: str) -> Any:
    """Kept for the life of the process: rank 0's is the server."""
    return dist.TCPStore(address, port, is_master=rank == "0", wait_for_workers=False)  # type: ignore[attr-defined]


def _join_launched(strategy: Strategy) -> None:
    """The ranks stay connected until the program ends, as the launcher expects."""
    for name, value in {**slurm_meeting_point(), **strategy.place.environment()}.items():
        os.environ.setdefault(name, value)
    if not dist.is_initialized():
        atexit.register(strategy.disconnect, failed=True)
    strategy.connect()


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
