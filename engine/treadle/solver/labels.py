"""Tensors whose last axis has names."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.errors import ConfigurationError

Names = str | Iterable[str]

# The operations below leave every column where it is. All others return plain tensors.
_COPIES = frozenset(
    {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type_as", "pin_memory"}
    | {"clone", "detach", "contiguous"}
)
_ROW_SELECTIONS = frozenset({"index_select", "narrow"})
_CONCATENATIONS = frozenset({"cat", "concat", "concatenate"})
# These move columns in place, so the tensor that they act on loses its labels.
_REARRANGEMENTS = frozenset(
    {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}
    | {"resize_", "resize_as_", "as_strided_", "set_"}
)


def as_names(names: Names, what: str = "labels") -> list[str]:
    """`names` as a list in which none repeats."""
    is_ordered = isinstance(names, Iterable) and not isinstance(names, set | frozenset)
    listed: list[Any] = list(names) if is_ordered and not isinstance(names, str) else [names]
    if not all(isinstance(name, str | int if is_ordered else str) for name in listed):
        raise ConfigurationError(
            f'The {what} must be a name or a list of names, such as ["x", "y"], not {names!r}.'
        )
    if len(set(listed)) != len(listed):
        repeated = [name for name, count in Counter(listed).items() if count > 1]
        raise ConfigurationError(f"Duplicate {what}: {repeated}. Give each column its own name.")
    return listed


def find_columns(labels: Sequence[str], names: Names, what: str = "the tensor") -> list[int]:
    """The position in `labels` of each of `names`."""
    positions = {label: position for position, label in enumerate(labels)}
    wanted = as_names(names)
    if unknown := [name for name in wanted if name not in positions]:
        raise ConfigurationError(f"Unknown labels {unknown}: {what} has {list(labels)}.")
    return [positions[name] for name in wanted]


def labels_of(value: object) -> list[str] | None:
    return value.labels if isinstance(value, LabelTensor) else None


def plain(tensor: Tensor) -> Tensor:
    return tensor.tensor if isinstance(tensor, LabelTensor) else tensor


def matched(value: Any, names: Sequence[str] | None, what: str) -> Any:
    """`value` without labels. If it had any, its columns are `names`, in that order."""
    if not isinstance(value, LabelTensor):
        return value
    labels = value.labels
    if labels is None or names is None or labels == names:
        return value.tensor
    return value.tensor[..., find_columns(labels, names, what)]


def labelled(tensor: Tensor, labels: Sequence[str] | None) -> Tensor:
    if labels is None:
        return tensor
    if not torch.compiler.is_compiling():
        return LabelTensor(tensor, labels)
    named = tensor.as_subclass(LabelTensor)  # The compiler cannot follow the constructor.
    named._labels = tuple(labels)
    return named


def is_names(index: object) -> bool:
    """Whether `index` selects columns by name."""
    if isinstance(index, list | tuple):
        return bool(index) and all(isinstance(name, str) for name in index)
    return isinstance(index, str)


class LabelTensor(Tensor):
    """A tensor with a name for each column of its last axis. It shares the given tensor's memory.

    Selecting rows or columns, moving, copying, pickling and concatenating keep the labels. Other
    operations give plain tensors, so a label never names a column that has become something else.
    """

    _labels: tuple[str, ...] | None = None

    @staticmethod
    def __new__(cls: type[LabelTensor], x: Any, labels: Names) -> LabelTensor:
        try:
            values = torch.as_tensor(x)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigurationError(
                f"LabelTensor takes a tensor or an array of numbers, then its labels: {error}."
            ) from None
        return plain(values).as_subclass(cls)

    def __init__(self, x: Any, labels: Names) -> None:
        self.labels = labels

    @property
    def labels(self) -> list[str] | None:
        return None if self._labels is None else list(self._labels)

    @labels.setter
    def labels(self, labels: Names) -> None:
        if labels is None or isinstance(labels, dict):
            raise ConfigurationError("Labels name the last axis: give a name or a list of names.")
        names, shape = as_names(labels), tuple(self.shape)
        if shape[-1:] != (len(names),):
            raise ConfigurationError(
                f"{len(names)} labels {names} do not fit a tensor of shape {shape}: "
                "give one for each column of its last axis."
            )
        self._labels = tuple(names)

    @property
    def tensor(self) -> Tensor:
        """The same values without labels."""
        return self.as_subclass(Tensor)

    def extract(self, names: Names) -> LabelTensor:
        """The columns called `names`, in that order."""
        names = as_names(names)
        return LabelTensor(self.tensor[..., find_columns(self._labels or (), names)], names)

    def append(self, other: LabelTensor) -> LabelTensor:
        """This tensor's columns, followed by those of `other`."""
        if (added := labels_of(other)) is None:
            raise ConfigurationError("append takes a LabelTensor. Label the new columns first.")
        names = [*(self._labels or ()), *added]
        return LabelTensor(torch.cat([self.tensor, plain(other)], dim=-1), names)

    @staticmethod
    def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
        """Concatenate. Along any axis but the last, columns are matched by name."""
        if not len(tensors):
            raise ConfigurationError("There is nothing to join: give at least one tensor.")
        names = labels_of(tensors[0])
        if names is not None and dim not in (-1, tensors[0].ndim - 1):
            tensors = [_in_order(tensor, names) for tensor in tensors]
        return torch.cat(list(tensors), dim)

    @staticmethod
    def vstack(tensors: Sequence[Tensor]) -> Tensor:
        return LabelTensor.cat(tensors)

    @staticmethod
    def stack(tensors: Sequence[Tensor]) -> Tensor:
        return LabelTensor.cat([tensor[None] for tensor in tensors])

    def __getitem__(self, index: Any) -> Tensor:
        if is_names(index):
            return self.extract(index)
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > 1 and is_names(parts[-1]):
            return self.extract(parts[-1])[parts[:-1]]
        selected = self.tensor[index]
        return _label_if_valid(selected, _labels_after_indexing(self, parts))

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*_operands(name, args), **kwargs)
            _drop_outdated_labels(name, args, kwargs.get("out"))
            if not args or not isinstance(result, Tensor) or result is args[0]:
                return result
            return _label_if_valid(result, _labels_after(name, args, kwargs))

    def __copy__(self) -> Tensor:
        return labelled(self.tensor, self._labels)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = copy.deepcopy(self.tensor.detach(), memo)
        return _rebuild(values, self._labels, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (self.tensor.detach(), self._labels, self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LabelTensor({self.tensor!r}, labels={self.labels})"


def _operands(name: str, args: tuple[Any, ...]) -> Sequence[Any]:
    """A compiled function first runs under a dispatch mode that refuses tensor subclasses."""
    if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack() or "__" in name:
        return args
    with torch._C._DisableTorchDispatch():
        return [plain(operand) for operand in args]


def _rebuild(values: Tensor, labels: Sequence[str] | None, requires_grad: bool) -> Tensor:
    return labelled(values, labels).requires_grad_(requires_grad)


torch.serialization.add_safe_globals([_rebuild])


def _in_order(tensor: Tensor, names: list[str]) -> Tensor:
    own = labels_of(tensor)
    if own is None or own == names:
        return tensor
    if len(own) != len(names):
        raise ConfigurationError(f"Cannot join rows labelled {own} to rows labelled {names}.")
    return LabelTensor(matched(tensor, names, "the tensor"), names)


def _label_if_valid(tensor: Tensor, labels: Sequence[str] | None) -> Tensor:
    if labels is None or tensor.shape[-1:] != (len(set(labels)),) or tensor.shape[-1] < len(labels):
        return tensor
    return LabelTensor(tensor, labels)


def _drop_outdated_labels(name: str, args: tuple[Any, ...], out: object) -> None:
    """Unlabel a tensor into which the operation `name` may have put other columns."""
    if isinstance(out, LabelTensor):
        out._labels = None
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if is_in_place and args and (own := labels_of(args[0])):
        others = filter(None, map(labels_of, args[1:]))
        if name in _REARRANGEMENTS or any(o != own and set(o) == set(own) for o in others):
            args[0]._labels = None


def _labels_after(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str] | None:
    """The labels of the result of the torch function `name`, where they are certain."""
    source = args[0]
    if name in _COPIES:
        return labels_of(source)
    dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
    if name in _ROW_SELECTIONS:
        return None if dim in (-1, source.ndim - 1) else labels_of(source)
    if name == "unsqueeze":
        return None if dim in (-1, source.ndim) else labels_of(source)
    if name not in _CONCATENATIONS and name != "stack":
        return None
    each = [labels_of(tensor) for tensor in source]
    if None in each:
        return None
    if dim in (-1, source[0].ndim - (name != "stack")):
        return None if name == "stack" else [label for labels in each for label in labels or ()]
    return each[0] if all(labels == each[0] for labels in each) else None


def _labels_after_indexing(source: LabelTensor, parts: tuple[Any, ...]) -> list[str] | None:
    labels = source.labels
    if labels is None or not parts:
        return labels
    last = parts[-1]
    if last is Ellipsis:
        alone = sum(part is Ellipsis for part in parts) == 1
        return labels if alone and sum(map(_axes_taken, parts)) < source.ndim else None
    if not any(part is Ellipsis for part in parts) and sum(map(_axes_taken, parts)) < source.ndim:
        return labels
    if isinstance(last, slice):
        return labels[last]
    # A list of columns stays the last axis only if no other index is an array.
    others_are_basic = all(part is Ellipsis or isinstance(part, slice) for part in parts[:-1])
    if others_are_basic and not isinstance(last, int) and last is not None:
        columns = torch.as_tensor(last)
        if columns.ndim == 1 and len(columns):
            return [labels[i] for i in torch.arange(len(labels))[columns.cpu()].tolist()]
    return None


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, slice):
        return 1
    index = torch.as_tensor(part)
    return index.ndim if index.dtype in (torch.bool, torch.uint8) else 1
