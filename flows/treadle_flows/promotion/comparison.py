"""Two models on the same samples: their scores, and a paired bootstrap of the difference."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.samples import Samples
from treadle_tasks.data import Array
from treadle_tasks.data.columns import category_key

PER_SAMPLE_METRICS = ("accuracy", "r2", "rmse", "mae")

TONIGHT = "tonight's test split"
OLD_PART = "the part that the champion was judged on"
LOGGED = "each model's own test run"

_SEED = 0
_RESAMPLES = 2000
# Beyond this many, groups are pooled at random: the interval stays valid, and the time bounded.
_MOST_GROUPS = 20_000


@dataclass(frozen=True)
class Comparison:
    """`gain` and its 95% interval are in the units of `Metric.gain`."""

    on: str
    candidate: float
    champion: float
    gain: float
    samples: int | None = None
    low: float | None = None
    high: float | None = None


def compare(
    metric: Metric,
    candidate: Mapping[str, Array],
    champion: Mapping[str, Array],
    candidate_samples: Samples,
    champion_samples: Samples,
) -> list[Comparison]:
    """Compare the outputs of `treadle_tasks.scoring` where neither model has seen the samples."""
    unseen = ~np.isin(champion["own_id"], champion_samples.seen)
    rows = np.flatnonzero(unseen & ~np.isin(candidate["own_id"], candidate_samples.seen))
    old, new = _pair(champion_samples.judged, champion["own_id"][rows])
    # The labels of that time: against tonight's, spoiled ones would make the champion look bad.
    old_targets = _respell(champion_samples.targets[old], candidate["target"])
    return [
        _bootstrap(
            metric,
            on,
            targets,
            [model["prediction"][part] for model in (candidate, champion)],
            candidate["group"][part],
        )
        for on, part, targets in (
            (TONIGHT, rows, candidate["target"][rows]),
            (OLD_PART, rows[new], old_targets),
        )
        if len(part)
    ]


def _pair(old: Array, new: Array) -> tuple[Array, Array]:
    """Positions of equal identities. Repeats, such as a graph's nodes, are paired in order."""
    order = np.argsort(new, kind="stable")
    first, end = (np.searchsorted(new[order], old, side=side) for side in ("left", "right"))
    old_order = np.argsort(old, kind="stable")
    repeat = np.empty(len(old), np.intp)
    repeat[old_order] = np.arange(len(old)) - np.searchsorted(old[old_order], old[old_order])
    matched = np.flatnonzero(first + repeat < end)
    return matched, order[(first + repeat)[matched]]


def _respell(old: Array, tonight: Array) -> Array:
    if old.dtype.kind != "U":
        return old
    names = np.unique(tonight).tolist()
    spelling = {category_key(name): name for name in names} | {name: name for name in names}
    classes, codes = np.unique(old, return_inverse=True)
    spelt = [
        spelling.get(name, spelling.get(category_key(name), name)) for name in classes.tolist()
    ]
    return np.array(spelt, dtype=str)[codes]


def _bootstrap(
    metric: Metric, on: str, targets: Array, predictions: list[Array], groups: Array
) -> Comparison:
    losses, to_score = _per_row(metric.name, targets, predictions)
    generator = np.random.default_rng(_SEED)
    _, group = np.unique(groups, return_inverse=True)
    if (count := group.max() + 1) > _MOST_GROUPS:
        group = (generator.permutation(count) % _MOST_GROUPS)[group]
    sums = np.stack([np.bincount(group, one) for one in (*losses, np.ones(len(group)))], axis=1)

    def scores(totals: Array) -> tuple[Array, Array]:
        return to_score(totals[..., 0] / totals[..., 2]), to_score(totals[..., 1] / totals[..., 2])

    candidate, champion = map(float, scores(sums.sum(axis=0)))
    size = len(sums)
    draws = (
        np.bincount(generator.integers(size, size=size), minlength=size) for _ in range(_RESAMPLES)
    )
    gains = metric.gain(*scores(np.array([draw @ sums for draw in draws])), champion)
    low, high = np.quantile(gains, [0.025, 0.975]).tolist()
    gain = metric.gain(candidate, champion, champion)
    return Comparison(on, candidate, champion, gain, len(targets), low, high)


def _per_row(
    name: str, targets: Array, predictions: list[Array]
) -> tuple[list[Array], Callable[[Array], Array]]:
    """Each model's value for each row, and the function from their mean to the metric."""
    if name == "accuracy":
        return [(one == targets).astype(float) for one in predictions], lambda mean: mean
    wanted = targets.reshape(len(targets), -1).astype(float)
    errors = [one.reshape(wanted.shape) - wanted for one in predictions]
    if name == "mae":
        return [np.abs(error).mean(axis=1) for error in errors], lambda mean: mean
    if name == "rmse":
        return [np.square(error).mean(axis=1) for error in errors], np.sqrt
    variance = np.where(wanted.var(axis=0) > 0, wanted.var(axis=0), 1)
    return [(np.square(error) / variance).mean(axis=1) for error in errors], lambda mean: 1 - mean
