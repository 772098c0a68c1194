"""Sources for a `DataLoader` over an indexed data set."""

from collections.abc import Iterator, Sized
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset, default_collate

from treadle.data.order import SampleOrder
from treadle.data.source import BatchSource, Pass, Shard
from treadle.data.workers import with_patient_workers
from treadle.randomness import reseed

# The share of a GPU's memory that one data set may take to stay on it.
_RESIDENT_SHARE = 0.1
_OF_TENSORS = (Tensor, TensorDataset, StackDataset)


class _OrderedSource(BatchSource):
    def __init__(self, loader: DataLoader[Any], order: SampleOrder) -> None:
        self._loader, self._order = loader, order

    def count(self, shard: Shard) -> int | None:
        return self._order.count(shard)

    def end_pass(self) -> None:
        self._order.end_pass()

    def state_dict(self) -> dict[str, Any]:
        return self._order.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._order.load_state_dict(state)


class TensorSource(_OrderedSource):
    """Cuts each batch from a data set's tensors with one indexing operation apiece."""

    def __init__(self, loader: DataLoader[Any], order: SampleOrder) -> None:
        super().__init__(loader, order)
        self._resident: list[tuple[Tensor, int, Tensor]] = []

    @staticmethod
    def serves(loader: DataLoader[Any]) -> bool:
        """Only exact types: a subclass may change what an item is."""
        if type(loader) is not DataLoader or loader.collate_fn is not default_collate:
            return False
        dataset: Any = loader.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        if loader.batch_sampler is None or type(dataset) not in _OF_TENSORS:
            return False
        return all(
            type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.requires_grad
            for tensor in _tensors(dataset)
        )

    def open(self, plan: Pass) -> Iterator[Any]:
        dataset: Any = self._loader.dataset
        rows, length = None, len(dataset)
        while type(dataset) is Subset:
            indices = _as_rows(dataset.indices, len(cast(Sized, dataset.dataset)))
            rows, dataset = indices if rows is None else indices[rows], dataset.dataset
        tensors = self._placed(_tensors(dataset), plan.device)
        order = self._order.open(plan, as_tensors=True)
        batches = _cut(tensors, order, rows, length)
        if type(dataset) is StackDataset and isinstance(dataset.datasets, dict):
            return (dict(zip(dataset.datasets, batch, strict=True)) for batch in batches)
        return (batch[0] for batch in batches) if type(dataset) is Tensor else batches

    def close(self) -> None:
        self._resident = []

    def _placed(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        """The tensors on the GPU if they fit. They are copied again after a change in place."""
        if device.type != "cuda":
            return tensors
        room = torch.cuda.get_device_properties(device).total_memory * _RESIDENT_SHARE
        if sum(t.nbytes for t in tensors) > room or any(t.is_inference() for t in tensors):
            return tensors
        versions = [(id(tensor), tensor._version) for tensor in tensors]
        if versions != [(id(tensor), version) for tensor, version, _ in self._resident]:
            self._resident.clear()
            self._resident = [(tensor, tensor._version, tensor.to(device)) for tensor in tensors]
        return [resident for _, _, resident in self._resident]


def _tensors(dataset: Any) -> list[Tensor]:
    if type(dataset) is Tensor:
        return [dataset]
    parts: Any = dataset.tensors if type(dataset) is TensorDataset else dataset.datasets
    return list(parts.values() if isinstance(parts, dict) else parts)


def _as_rows(indices: Any, length: int) -> Tensor:
    if isinstance(indices, range):
        indices = torch.arange(indices.start, indices.stop, indices.step, device="cpu")
    rows = torch.as_tensor(indices, dtype=torch.int64, device="cpu")
    return torch.where(rows < 0, rows + length, rows)


def _cut(
    tensors: list[Tensor], order: Iterator[Any], rows: Tensor | None, length: int
) -> Iterator[list[Tensor]]:
    devices = [tensor.device for tensor in tensors]
    on_host = all(device.type == "cpu" for device in devices)
    for index in order:
        if not isinstance(index, Tensor):
            index = _as_rows(list(index), length)
        if rows is not None:
            index = rows.index_select(0, index)
        if on_host:
            yield [tensor.index_select(0, index) for tensor in tensors]
        else:
            moved = {device: index.to(device, non_blocking=True) for device in set(devices)}
            yield [t.index_select(0, moved[d]) for t, d in zip(tensors, devices, strict=True)]


class LoaderSource(_OrderedSource):
    """Runs a copy of the user's `DataLoader` on our order, seeding whoever reads each batch."""

    def __init__(self, loader: DataLoader[Any], order: SampleOrder) -> None:
        super().__init__(with_patient_workers(loader), order)
        self._indices = _Indices()
        # A DataLoader forbids assigning these once it is built, and may be of any subclass.
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(self._loader).update({name: self._indices, "generator": None, "in_order": True})

    def open(self, plan: Pass) -> Iterator[Any]:
        prepare = _SeededOnArrival if self._loader.num_workers else _seeded
        numbered = enumerate(self._order.open(plan), plan.start)
        self._indices.rest = (prepare(plan.item_seed, number, batch) for number, batch in numbered)
        reseed(plan.item_seed, -1)
        return iter(self._loader)

    def close(self) -> None:
        self._loader._iterator = None


class _Indices:
    """Stands in for a sampler. A loader with workers asks for its iterator twice."""

    rest: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.rest


def _seeded(seed: int, number: int, indices: Any) -> Any:
    reseed(seed, number)
    return indices


class _SeededOnArrival:
    """Indices that seed the worker which takes them off its queue, just before it reads them."""

    def __init__(self, seed: int, number: int, indices: Any) -> None:
        self._arguments = (seed, number, indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seeded, self._arguments
