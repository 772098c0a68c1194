"""Tensors that FSDP divides over ranks. Each rank writes its rows to a file of its own."""

from typing import Any

import torch
from torch import Tensor

from treadle import storage
from treadle.checkpoint.plain import KeyPath


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's rows of a divided tensor; any other tensor as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def shard_folder(path: str) -> str:
    return f"{path}.shards"


def shard_file(path: str, token: str, rank: int) -> str:
    """`token` differs between saves, so a half-written save never touches the one before it."""
    return storage.join(shard_folder(path), f"{token}-rank{rank}.pt")


class Shards:
    """One rank's rows of each divided tensor, and where in the checkpoint those belong."""

    def __init__(self) -> None:
        self.paths: list[KeyPath] = []
        self.tensors: list[Tensor] = []

    def add(self, path: KeyPath, rows: Tensor) -> Tensor:
        """Keep the rows; returns what stands for them in the main file."""
        self.paths.append(path)
        self.tensors.append(rows)
        return torch.empty(0)


def join_into(flat: dict[str, Any], paths: list[KeyPath], ranks: list[list[Tensor]]) -> None:
    """Put each whole tensor in its place."""
    for path, parts in zip(paths, zip(*ranks, strict=True), strict=True):
        holder = flat
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = torch.cat(parts)


def divided_like(whole: Tensor, like: Tensor) -> Tensor:
    """`whole`, divided as `like` is, if that is divided at all."""
    if not is_sharded(like) or is_sharded(whole) or whole.shape != like.shape:
        return whole
    from torch.distributed.tensor import DTensor, distribute_tensor

    assert isinstance(like, DTensor)
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
