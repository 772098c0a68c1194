"""`Strategy`: this rank's place in a run, and its ways of talking to the others."""

import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.containers import map_leaves
from treadle.data.source import Shard
from treadle.distributed import wire
from treadle.distributed.placement import Place, choose_devices, launched_place
from treadle.distributed.threads import calm_gloo
from treadle.errors import ConfigurationError

# Lightning's variants differ in how ranks start and in unused parameters; both are automatic here.
_DDP = ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")
_UNUSED = ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
_NAMES = {"fsdp": "fsdp", **{stem + end: "ddp" for stem in _DDP for end in _UNUSED}}
# Ranks may wait long for one that prepares data. A rank that dies is noticed by its closed socket.
_PATIENCE = timedelta(days=1)


class Strategy:
    """With one process, or outside a run, each collective returns this process's own value."""

    def __init__(self, name: str, accelerator: str, devices: Any, num_nodes: int) -> None:
        if name != "auto" and (not isinstance(name, str) or name not in _NAMES):
            raise ConfigurationError(f"strategy={name!r}: give 'auto', 'ddp' or 'fsdp'.")
        if type(num_nodes) is not int or num_nodes < 1:
            raise ConfigurationError(f"num_nodes={num_nodes!r}: give a whole number, 1 or more.")
        self.devices, self.num_nodes = choose_devices(accelerator, devices), num_nodes
        wanted = len(self.devices) * num_nodes
        alone = wanted == 1 and devices not in ("auto", None, -1) and name == "auto"
        launched = None if alone else launched_place()
        if launched and devices not in ("auto", None, -1) and launched.world_size != wanted:
            raise ConfigurationError(
                f"The launcher started {launched.world_size} ranks, but devices × num_nodes is "
                f"{wanted}. Make them agree, or leave devices at 'auto'."
            )
        node = int(os.environ.get("NODE_RANK", 0)) if num_nodes > 1 else 0
        self.place = launched or Place(node * len(self.devices), 0, node, wanted)
        self.starts_own_ranks = launched is None
        self.name = _NAMES.get(name, "ddp" if self.world_size > 1 else "single")
        self.connected = self.spans_nodes = False
        self.some_are_idle = False
        """Whether a rank has run out of batches, and so is not in the present step."""
        self._host: Any = None
        self._writers: Any = None

    @property
    def global_rank(self) -> int:
        return self.place.rank

    @property
    def local_rank(self) -> int:
        return self.place.local_rank

    @property
    def node_rank(self) -> int:
        return self.place.node_rank

    @property
    def world_size(self) -> int:
        return self.place.world_size

    @property
    def is_global_zero(self) -> bool:
        return self.place.rank == 0

    @property
    def root_device(self) -> torch.device:
        # A launcher may show each rank only its own GPU.
        return self.devices[self.place.local_rank % len(self.devices)]

    @property
    def shard(self) -> Shard:
        return Shard(self.global_rank, self.world_size) if self.connected else Shard()

    @property
    def sharded(self) -> bool:
        """Whether the weights are divided over the ranks now."""
        return self.connected and self.name == "fsdp"

    def connect(self, store: Any = None) -> None:
        """Join the other ranks, through `store` or else as the environment says."""
        device = self.root_device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            # NCCL refuses two ranks on one GPU.
            own_gpus = device.type == "cuda" and len(set(self.devices)) == len(self.devices)
            dist.init_process_group(
                "nccl" if own_gpus else "gloo",
                store=store,
                rank=self.global_rank,
                world_size=self.world_size,
                device_id=device if own_gpus else None,
            )
        # Decisions travel between hosts, so that sharing one never waits for a GPU.
        self._host = dist.new_group(backend="gloo", timeout=_PATIENCE)
        if self.name == "fsdp":
            self._writers = dist.new_group(backend="gloo")
        self.connected = True
        self.spans_nodes = self.any(self.node_rank > 0)
        calm_gloo()

    def disconnect(self, *, failed: bool) -> None:
        self.connected = self.some_are_idle = False
        self._host = self._writers = None
        if not dist.is_initialized():
            return
        if failed and dist.get_backend() == "nccl":
            dist.distributed_c10d._abort_process_group()  # Destroying would wait for the dead.
        else:
            dist.destroy_process_group()

    def barrier(self, name: str | None = None) -> None:
        self.host_reduce([0.0])

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Rank `src`'s object. The argument is left as it is."""
        if not self.connected:
            return obj
        data = [wire.dumps(obj) if self.global_rank == src else b""]
        dist.broadcast_object_list(data, src, self._host)
        return obj if self.global_rank == src else wire.loads(data[0])

    def gather_objects(self, obj: Any) -> list[Any]:
        """Every rank's object, in rank order."""
        if not self.connected:
            return [obj]
        gathered = [b""] * self.world_size
        dist.all_gather_object(gathered, wire.dumps(obj), self._host)
        return [wire.loads(data) for data in gathered]

    def all_gather(self, data: Any, sync_grads: bool = False) -> Any:
        """Each tensor or number in `data` from every rank, stacked along a new first axis.

        Where the ranks' first axes differ, they are joined end to end under a new axis of length
        1. With one process there is no new axis, as in Lightning.
        """
        if self.connected and self.some_are_idle:
            raise ConfigurationError(
                "all_gather was called in a step that a rank has no batch for, since Treadle does "
                "not pad the data. Gather at the epoch's end, or use drop_last=True."
            )

        def gathered(value: Any) -> Tensor:
            tensor = torch.as_tensor(value, device=self.root_device).contiguous()
            if not self.connected:
                return tensor
            shapes = self.gather_objects(tuple(tensor.shape))
            if len(set(shapes)) == 1:
                return torch.stack(self._parts(tensor, sync_grads))
            if len({(len(shape), shape[1:]) for shape in shapes}) > 1:
                raise ConfigurationError(
                    f"all_gather got the shapes {shapes}. Only their first axes may differ; use "
                    "strategy.gather_objects for anything else."
                )
            padding = tensor.new_zeros(max(shapes)[0] - len(tensor), *tensor.shape[1:])
            parts = self._parts(torch.cat([tensor, padding]), sync_grads)
            return torch.cat([p[: shape[0]] for p, shape in zip(parts, shapes, strict=True)])[None]

        return map_leaves(data, lambda value: isinstance(value, Tensor | int | float), gathered)

    def _parts(self, tensor: Tensor, sync_grads: bool) -> list[Tensor]:
        if sync_grads:
            from torch.distributed.nn.functional import all_gather

            return list(all_gather(tensor))
        parts = [torch.empty_like(tensor) for _ in range(self.world_size)]
        dist.all_gather(parts, tensor.detach())
        return parts

    def reduce(self, tensor: Tensor, reduce_op: str = "mean") -> Tensor:
        """The mean, sum, min or max of a tensor over the ranks."""
        if not self.connected:
            return tensor
        parts = self.all_gather(torch.as_tensor(tensor)[None])[:, 0]
        reducers = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}
        if reduce_op in ("mean", "avg"):
            return torch.sum(parts, 0) / self.world_size
        return reducers[reduce_op](parts, 0)  # type: ignore[no-any-return,operator]

    def host_reduce(self, numbers: Sequence[float], *, maximum: bool = False) -> list[float]:
        """The sum, or the maximum, of each number over the ranks."""
        if not self.connected:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, self._host)
        return tensor.tolist()

    def any(self, flag: bool) -> bool:
        return self.host_reduce([flag])[0] > 0 if self.connected else flag

    @torch.no_grad()
    def copy_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.connected else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0, self._host if tensor.is_cpu else None)
            if not tensor.is_contiguous():
                tensor.copy_(dense)

    def hand_to_first_writer(self, part: Any) -> Iterator[tuple[int, Any]]:
        """On rank 0, each rank and its part, one at a time. On the others, nothing."""
        if not self.is_global_zero:
            dist.send_object_list([wire.dumps(part)], 0, self._writers)
            return
        yield 0, part
        for rank in range(1, self.world_size):
            received = [b""]
            dist.recv_object_list(received, rank, self._writers)
            yield rank, wire.loads(received[0])

    def all_writers_succeeded(self, succeeded: bool) -> bool:
        """A meeting of the ranks' writer threads, on a group that the loops never use."""
        flag = torch.tensor([int(succeeded)], device="cpu")
        dist.all_reduce(flag, dist.ReduceOp.MIN, self._writers)
        return bool(flag)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "connected": False, "_host": None, "_writers": None}
