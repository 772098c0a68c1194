"""Two models on the same samples: their scores, and a paired interval of the difference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.pairing import RELABELLED, PairedSet, Side
from treadle_tasks.data import Array
from treadle_tasks.params.directions import direction
from treadle_tasks.reports import measures
from treadle_tasks.reports.measures import Estimate

LOGGED = "each model's own test run"

LEAST_SAMPLES = 30
LEAST_GROUPS = 5

_LEAST_OF_A_CLASS = 6  # With fewer, a single sample would decide.
_CLASS_GUARDS = ("balanced_accuracy", "average_precision", "auc")
# How unlikely a class's loss must be by chance, over all classes; and if none of it is found.
_LOST_CLASS_CHANCE = 0.02
_WHOLLY_LOST_CLASS_CHANCE = 0.13


class Role(StrEnum):
    """How the gate reads a comparison."""

    MAIN = "main"
    GUARD = "guard"
    """It looks for what the main measure is blind to, and counts only when it falls far."""
    BALANCE = "balance"
    """A guard whose smaller falls count too, if they leave room for a large one."""
    LOST_CLASS = "lost class"


@dataclass(frozen=True)
class Comparison:
    """`gain` and its 95% interval are in the units of `Metric.gain`."""

    on: str
    metric: str
    role: Role
    candidate: float
    champion: float
    """The rival's score, whichever it is."""
    gain: float
    samples: int | None = None
    low: float | None = None
    high: float | None = None


def can_pair(metric: Metric, both: PairedSet) -> bool:
    """Whether both models give what it takes to compute the metric for each sample."""
    if metric.name in both.candidate.values and metric.name in both.rival.values:
        return True
    known = _shared_measures(both)
    return bool(known) and (not metric.is_named or metric.name in known)


def compare(metric: Metric, both: PairedSet) -> list[Comparison]:
    """The main measure first, then any others. A set with too few samples gives none."""
    if not _is_enough(both.groups):
        return []
    if both.on == RELABELLED:
        is_given = metric.name in both.candidate.values and metric.name in both.rival.values
        found = [
            _compare(metric.name, Role.GUARD, both, maximise=metric.maximise) if is_given else None
        ]
    elif metric.is_named or not _shared_measures(both):
        shared = [name for name in both.candidate.values if name in both.rival.values]
        guards = [] if metric.is_named else [one for one in shared if direction(one) == "max"]
        found = [_compare(metric.name, Role.MAIN, both, maximise=metric.maximise)]
        found += [_compare(name, Role.GUARD, both) for name in guards if name != metric.name]
    elif both.classes:
        found = [_compare("accuracy", Role.MAIN, both), *_lost_classes(both)]
        rarest = np.unique(both.rival.target, return_counts=True)[1].min()
        roles = {"balanced_accuracy": Role.BALANCE} if rarest >= _LEAST_OF_A_CLASS else {}
        found += [_compare(name, roles.get(name, Role.GUARD), both) for name in _CLASS_GUARDS]
    else:
        found = list(_compare_numbers(both))
    return [] if found[0] is None else [one for one in found if one is not None]


def against_constant(metric: Metric, alone: PairedSet) -> list[Comparison] | None:
    """The candidate against a model that ignores its inputs; None if none can be scored."""
    known = _shared_measures(alone)
    if not known:
        return None
    is_named = metric.is_named and metric.name in known
    if not _is_enough(alone.groups):
        return []
    names = [*_CLASS_GUARDS, "accuracy"] if alone.classes else ["r2", "median_error"]
    if not (is_named or alone.classes):
        alone = _without_outliers(alone)
    own = alone.candidate._replace(values={})
    found: list[Comparison | None] = []
    for name in dict.fromkeys([metric.name, *names] if is_named else names):
        constant = own._replace(prediction=measures.constant(name, own.target, own.prediction))
        both = alone._replace(candidate=own, rival=constant)
        found.append(_compare(name, Role.GUARD if found else Role.MAIN, both))
    return [] if found[0] is None else [one for one in found if one is not None]


def _is_enough(groups: Array) -> bool:
    return len(groups) >= LEAST_SAMPLES and len(np.unique(groups)) >= LEAST_GROUPS


def _shared_measures(both: PairedSet) -> dict[str, measures.Measure]:
    ours, theirs = both.candidate, both.rival
    is_alike = ours.predicts and theirs.predicts and ours.target.ndim == theirs.target.ndim
    return measures.for_targets(ours.target) if is_alike else {}


def _compare_numbers(both: PairedSet) -> Iterator[Comparison | None]:
    """One wild target fills R²'s denominator, and then all models score alike."""
    usual = _without_outliers(both)
    main = _compare("r2", Role.MAIN, usual)
    assert main is not None
    if left_out := len(both.groups) - len(usual.groups):
        yield replace(main, metric=f"r2 without {left_out:,} outlier{'s' * (left_out > 1)}")
        yield _compare("r2", Role.GUARD, both)
    else:
        yield main
    # Near a perfect fit, equal models' errors differ by large factors, and that matters to nobody.
    # So the unit is a constant's RMSE, capped in case many targets are wild.
    errors = np.abs(usual.rival.target - np.median(usual.rival.target, 0))
    spread = min(np.sqrt(np.square(errors).mean()), 4 * np.quantile(errors, 0.75) or np.inf)
    if spread and np.array_equal(both.candidate.target, both.rival.target):
        yield _compare("median_error", Role.GUARD, both, scale=float(spread))


def _without_outliers(both: PairedSet) -> PairedSet:
    """Less the rows whose target lies far outside the range of nearly all distinct values."""
    is_usual = np.ones(len(both.groups), bool)
    for column in both.candidate.target.T:
        distinct = np.unique(column)
        end = max(2, len(distinct) // 20) if len(distinct) > 8 else 1
        if len(distinct) > 3:
            low, high = distinct[end], distinct[-1 - end]
            is_usual &= np.abs(column - (low + high) / 2) <= 3.5 * (high - low)

    def usual(side: Side) -> Side:
        return Side(side.target[is_usual], side.prediction[is_usual], {})

    sides = usual(both.candidate), usual(both.rival)
    return PairedSet(both.on, *sides, both.groups[is_usual], both.classes)


def _lost_classes(both: PairedSet) -> Iterator[Comparison]:
    """Classes of which the candidate finds half as many or fewer. A mean would hide one of many."""
    actual, size = both.rival.target, len(both.classes)
    ours, theirs = (
        np.argmax(side.prediction, 1) == side.target for side in (both.candidate, both.rival)
    )
    counts, found, had = (np.bincount(actual, one, size) for one in (None, ours, theirs))
    tries = max(1, int(np.count_nonzero(counts)) - 1)
    for at in np.flatnonzero((found <= had / 2) & (had - found > 0.2 * counts)):
        rows = actual == at
        groups = np.unique(both.groups[rows], return_inverse=True)[1]
        change = np.bincount(groups, ours[rows].astype(int) - theirs[rows])
        chance = _sign_test(int((change < 0).sum()), int((change > 0).sum()))
        if chance * tries <= (_LOST_CLASS_CHANCE if found[at] else _WHOLLY_LOST_CLASS_CHANCE):
            now, before = float(found[at] / counts[at]), float(had[at] / counts[at])
            name, samples = f"recall of {both.classes[at]!r}", int(counts[at])
            yield Comparison(both.on, name, Role.LOST_CLASS, now, before, now - before, samples)


def _sign_test(lost: int, won: int) -> float:
    """The chance that a fair coin wins this seldom."""
    tosses = lost + won
    whole = math.lgamma(tosses + 1) - tosses * math.log(2)
    return sum(
        math.exp(whole - math.lgamma(k + 1) - math.lgamma(tosses - k + 1)) for k in range(won + 1)
    )


def _compare(
    name: str, role: Role, both: PairedSet, scale: float | None = None, maximise: bool | None = None
) -> Comparison | None:
    is_given = name in both.candidate.values and name in both.rival.values
    ours, theirs = (_estimate(name, side, is_given) for side in (both.candidate, both.rival))
    if ours is None or theirs is None:
        return None
    metric = Metric(name, direction(name) == "max" if maximise is None else maximise)
    scale = theirs.value if scale is None else scale
    gain = metric.gain(ours.value, theirs.value, scale)
    reach = _half_width(metric.gain(ours.parts, theirs.parts, scale), both.groups)
    figures = ours.value, theirs.value, gain, len(both.groups), gain - reach, gain + reach
    return Comparison(both.on, name, role, *figures)


def _estimate(name: str, side: Side, is_given: bool) -> Estimate | None:
    if is_given:
        return measures.mean_of(side.values[name])
    return measures.for_targets(side.target)[name](side.target, side.prediction)


def _half_width(parts: Array, groups: Array) -> float:
    """Of the 95% interval of a sum, where whole groups are what is drawn."""
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], parts - parts.mean())
    freedom = max(1, len(sums) - 1)
    student = 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3  # Cornish-Fisher
    return student * math.sqrt(np.square(sums).sum() * len(sums) / freedom)
