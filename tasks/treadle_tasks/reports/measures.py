"""The figures of the reports and the gate, from targets and predictions. Nothing imports torch.

Targets are class numbers with predictions of shape (rows, classes), or else both are numbers of
shape (rows, outputs).
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from treadle_tasks.data import Array

CONSTANT = "constant_"
"""In a report, the prefix of what a model that ignores its inputs would score."""

VALUE = "value/"
"""Among a model's scores, the prefix of a metric that a user's Module gives for each sample."""

# Of two classes the second is the one to find, unless the first has less than this share.
_RARE_SHARE = 0.4


class Estimate(NamedTuple):
    """A figure, and what each row adds to it, to first order and up to a constant.

    Two models' parts on the same rows give the sampling error of their difference.
    """

    value: float
    parts: Array


Measure = Callable[[Array, Array], Estimate | None]


def mean_of(values: Array) -> Estimate:
    """The mean of one value for each row."""
    return Estimate(float(values.mean()), values / len(values))


def log_losses(actual: Array, probabilities: Array) -> Array:
    """Each row's cross-entropy."""
    of_actual = probabilities[np.arange(len(actual)), actual].astype(np.float64)
    losses: Array = -np.log(np.maximum(of_actual, np.finfo(np.float32).tiny))
    return losses


def _loss(actual: Array, probabilities: Array) -> Estimate:
    return mean_of(log_losses(actual, probabilities))


def _accuracy(actual: Array, probabilities: Array) -> Estimate:
    return mean_of(probabilities.argmax(1) == actual)


def _balanced_accuracy(actual: Array, probabilities: Array) -> Estimate:
    counts = np.bincount(actual)
    is_right, classes = probabilities.argmax(1) == actual, np.count_nonzero(counts)
    recalls = np.bincount(actual, is_right) / np.maximum(counts, 1)
    return Estimate(float(recalls.sum() / classes), is_right / (counts[actual] * classes))


def _macro_f1(actual: Array, probabilities: Array) -> Estimate:
    predicted, size = probabilities.argmax(1), probabilities.shape[1]
    is_right = predicted == actual
    both = np.bincount(actual, minlength=size) + np.bincount(predicted, minlength=size)
    classes, both = np.count_nonzero(both), np.maximum(both, 1)
    f1 = 2 * np.bincount(actual, is_right, size) / both
    parts = (2 * is_right - f1[actual]) / both[actual] - f1[predicted] / both[predicted]
    return Estimate(float(f1.sum() / classes), parts / classes)


def _each_class(actual: Array, probabilities: Array) -> Iterator[tuple[Array, Array]]:
    counts = np.bincount(actual)
    present = np.flatnonzero(counts).tolist()
    if len(present) == 2:
        present = present[:1] if counts[present[0]] < _RARE_SHARE * len(actual) else present[1:]
    for one in present:
        if counts[one] < len(actual):
            yield actual == one, np.ascontiguousarray(probabilities[:, one])


def _over_classes(of_one: Callable[[Array, Array], Estimate]) -> Measure:
    def measure(actual: Array, probabilities: Array) -> Estimate | None:
        values, parts = [], np.zeros(len(actual))
        for is_positive, scores in _each_class(actual, probabilities):
            estimate = of_one(is_positive, scores)
            values.append(estimate.value)
            parts += estimate.parts
        return Estimate(sum(values) / len(values), parts / len(values)) if values else None

    return measure


def _share_below(others: Array, scores: Array) -> Array:
    """For each score, the share of `others` below it. A tie counts as half."""
    others = np.sort(others)
    below, not_above = np.searchsorted(others, scores), np.searchsorted(others, scores, "right")
    shares: Array = (below + not_above) / (2 * len(others))
    return shares


def _auc(is_positive: Array, scores: Array) -> Estimate:
    positives, negatives = scores[is_positive], scores[~is_positive]
    wins = _share_below(negatives, positives)
    parts = np.empty(len(scores))
    parts[is_positive] = wins / len(positives)
    parts[~is_positive] = (1 - _share_below(positives, negatives) - wins.mean()) / len(negatives)
    return Estimate(float(wins.mean()), parts)


def _average_precision(is_positive: Array, scores: Array) -> Estimate:
    # Each positive's score is a threshold. `reach` counts the thresholds that a row passes.
    thresholds = np.sort(scores[is_positive])
    count, reach = len(thresholds), np.searchsorted(thresholds, scores, "right")
    passing = np.bincount(reach, minlength=count + 1)[::-1].cumsum()[::-1][1:]
    precision = (count - np.searchsorted(thresholds, thresholds)) / passing
    raised, lowered = (np.append(0, np.cumsum(one / passing))[reach] for one in (1, precision))
    parts = is_positive * (precision[reach - 1] + raised) - lowered
    return Estimate(float(precision.mean()), parts / count)


def _rmse(actual: Array, values: Array) -> Estimate:
    mean, parts = mean_of(np.square(values - actual).mean(1))
    return Estimate(math.sqrt(mean), parts / (2 * math.sqrt(mean) or 1))


def _mae(actual: Array, values: Array) -> Estimate:
    return mean_of(np.abs(values - actual).mean(1))


def _r2(actual: Array, values: Array) -> Estimate:
    """The mean over the outputs. One that never varies counts as 0."""
    variance, squares = actual.var(0), np.square(values - actual)
    weights = (variance > 0) / np.where(variance, variance, 1)
    explained = (variance - squares.mean(0)) * weights
    return Estimate(float(explained.mean()), -(squares * weights).mean(1) / len(actual))


def _median_error(actual: Array, values: Array) -> Estimate:
    errors = np.abs(values - actual)
    step = min(0.25, len(errors) ** (-1 / 3))
    low, median, high = np.quantile(errors, [0.5 - step, 0.5, 0.5 + step])
    # A row above the median moves it by the spacing of the errors there.
    return Estimate(
        float(median), (errors > median).mean(1) * (high - low) / (2 * step * len(errors))
    )


FOR_CLASSES: dict[str, Measure] = {
    "loss": _loss,
    "accuracy": _accuracy,
    "balanced_accuracy": _balanced_accuracy,
    "macro_f1": _macro_f1,
    "auc": _over_classes(_auc),
    "average_precision": _over_classes(_average_precision),
}
FOR_NUMBERS: dict[str, Measure] = {
    "rmse": _rmse,
    "mae": _mae,
    "median_error": _median_error,
    "r2": _r2,
}


def for_targets(actual: Array) -> dict[str, Measure]:
    """The measures that suit these targets. One gives None where it needs a second class."""
    return FOR_CLASSES if actual.ndim == 1 else FOR_NUMBERS


def constant(name: str, actual: Array, like: Array) -> Array:
    """The predictions of a model that knows these targets, but cannot tell the rows apart."""
    if actual.ndim == 1:
        answer = np.bincount(actual, minlength=like.shape[1]) / len(actual)
    else:
        answer = actual.mean(0) if name in ("rmse", "r2") else np.median(actual, 0)
    return np.broadcast_to(answer, like.shape)


def figures(actual: Array, predictions: Array) -> dict[str, float]:
    """Every measure, and then what a constant would score in each."""
    found, baseline = {}, {}
    for name, measure in for_targets(actual).items():
        ours = measure(actual, predictions)
        theirs = measure(actual, constant(name, actual, predictions))
        if ours is not None and theirs is not None:
            found[name], baseline[CONSTANT + name] = ours.value, theirs.value
    return found | baseline


def beside_constants(metrics: Mapping[str, float]) -> list[tuple[str, float, float | None]]:
    """A report's figures as (name, value, what a constant would score)."""
    return [
        (name, value, metrics.get(CONSTANT + name))
        for name, value in metrics.items()
        if not (name.startswith(CONSTANT) and name.removeprefix(CONSTANT) in metrics)
    ]


def in_words(metrics: Mapping[str, float]) -> str:
    """A report's own figures on one line."""
    return ", ".join(f"{name} {value:.4g}" for name, value, _ in beside_constants(metrics))
