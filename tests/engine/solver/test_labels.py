import copy
import io
import operator
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.errors import ConfigurationError
from treadle.solver import LabelTensor

NAMES = ["a", "b", "c"]


def tagged(*shape):
    """Each value is its column's number, so a label can be checked against what it names."""
    return LabelTensor(torch.arange(3.0).expand(*shape, 3).clone(), NAMES)


def assert_right_or_absent(result):
    labels = getattr(result, "labels", None)
    if labels is not None:
        expected = torch.tensor([NAMES.index(label) for label in labels], dtype=result.dtype)
        assert result.shape[-1] == len(labels)
        assert torch.equal(result.tensor, expected.expand(result.shape))


def test_columns_come_in_the_order_asked():
    x = tagged(4)
    for picked in (x.extract(["c", "a"]), x[["c", "a"]], x["c", "a"], x[:, ["c", "a"]]):
        assert picked.labels == ["c", "a"]
        assert picked[0].tolist() == [2, 0]
    assert x["b"].shape == x.extract("b").shape == (4, 1)


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x[1],
        lambda x: x[1:],
        lambda x: x[[2, 0]],
        lambda x: x[torch.tensor([True, False, True])],
        lambda x: x[0, :],
        lambda x: next(iter(x)),
        lambda x: x.to(torch.float64),
        lambda x: x.clone().detach().requires_grad_(),
        lambda x: torch.cat([x, x]),
        lambda x: torch.stack([x, x]),
        lambda x: LabelTensor.vstack([x, x["c", "b", "a"]]),
        lambda x: x["a"].append(x["b", "c"]),
        copy.copy,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        saved_and_loaded,
    ],
)
def test_labels_are_kept(operation):
    result = operation(tagged(3))
    assert result.labels == NAMES
    assert_right_or_absent(result)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.T,
        lambda x: x.t_(),
        lambda x: x.transpose_(0, 1),
        lambda x: x.flip(1),
        lambda x: x.roll(1, 1),
        lambda x: x.permute(1, 0),
        lambda x: x.sum(1),
        lambda x: x @ torch.rand(3, 3),
        lambda x: x + x["c", "b", "a"],
        lambda x: x[:, 0],
        lambda x: x[[0, 1, 2], [2, 1, 0]],
        lambda x: x[x > -1],
        lambda x: x.index_select(1, torch.tensor([2, 1, 0])),
        lambda x: x.unsqueeze(2),
        lambda x: torch.cat([x, x], 1),
        lambda x: torch.cat([x, x["c", "b", "a"]]),
        lambda x: torch.stack([x, x, x], 2),
        lambda x: x.sort(descending=True).values,
        lambda x: x.clone().copy_(x["c", "b", "a"]),
        lambda x: operator.iadd(x, x["c", "b", "a"]),
        lambda x: operator.setitem(x, slice(None), x["c", "b", "a"]) or x,
        lambda x: torch.neg(x.tensor, out=x),
    ],
)
def test_labels_are_never_wrong(operation):
    assert_right_or_absent(operation(tagged(3)))


INDEX_PARTS = st.sampled_from(
    [0, -1, None, ..., slice(None), slice(1, None), slice(None, None, 2), [2, 0, 1], [1, 1], True]
) | st.sampled_from([torch.tensor([True, False, True]), torch.eye(3).bool(), torch.tensor(1)])


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(INDEX_PARTS, min_size=1, max_size=4))
def test_any_index_gives_the_plain_values_and_no_wrong_label(parts):
    x = tagged(3, 3)
    try:
        expected = x.tensor[tuple(parts)]
    except IndexError:
        return
    result = x[tuple(parts)]
    assert torch.equal(result, expected)
    assert_right_or_absent(result)


def test_gradients_flow_through_names():
    x = tagged(2).requires_grad_()
    (x["c"] * 3).sum().backward()
    assert x.grad.tolist() == [[0, 0, 3], [0, 0, 3]]


def test_relabelling_leaves_the_original_alone():
    x = tagged(2)
    assert LabelTensor(x, ["p", "q", "r"]).labels == ["p", "q", "r"]
    x.labels.append("d")
    assert x.labels == NAMES


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LabelTensor(torch.ones(2, 3), ["a", "b"]), r"2 labels .* shape \(2, 3\)"),
        (lambda: LabelTensor(torch.ones(2, 2), ["a", "a"]), r"Duplicate labels: \['a'\]"),
        (lambda: tagged(2).extract(["a", "z"]), r"Unknown labels \['z'\].*'a', 'b', 'c'"),
    ],
)
def test_bad_labels(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()
