"""Finding the test samples on which two models can be compared fairly."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from treadle_flows.promotion.samples import Samples
from treadle_tasks.data import Array
from treadle_tasks.data.columns import category_key
from treadle_tasks.reports.measures import VALUE

TONIGHT = "tonight's test split"
OLD_PART = "the part that it was judged on"

Scores = Mapping[str, Array]
"""A model's answers on tonight's test split, from `treadle_tasks.usage.gate_scores`."""


class Side(NamedTuple):
    """One model on one set."""

    target: Array
    prediction: Array
    """Without columns, as is `target`, if a user's Module gives only `values`."""
    values: dict[str, Array]
    """One for each sample, by the metric's name."""

    @property
    def predicts(self) -> bool:
        """Whether there are predictions and targets."""
        return bool(self.prediction.shape[1])


class PairedSet(NamedTuple):
    """Both models on the same rows. Classes are numbered by their place in `classes`."""

    on: str
    candidate: Side
    rival: Side
    groups: Array
    classes: list[str]


def paired_sets(
    candidate: Scores, rival: Scores, candidate_samples: Samples, rival_samples: Samples
) -> Iterator[PairedSet]:
    """Tonight's samples that neither model has seen, and of those the rival's old ones."""
    ours, theirs = pair(candidate["id"], rival["id"])
    if not len(ours) and len(candidate["id"]) == len(rival["id"]):
        # Two versions of a user's DataModule may give the same samples in other units.
        ours = theirs = np.arange(len(rival["id"]))
    unseen = _unseen(candidate, candidate_samples)[ours] & _unseen(rival, rival_samples)[theirs]
    ours, theirs = ours[unseen], theirs[unseen]
    classes = _classes(candidate, rival, rival_samples.targets)
    sides = _side(candidate, ours, classes), _side(rival, theirs, classes)
    yield PairedSet(TONIGHT, *sides, candidate["group"][ours], classes.names)

    old, new = pair(rival_samples.judged, rival["own_id"][theirs])
    first, second = _side(candidate, ours[new], classes), _side(rival, theirs[new], classes)
    if first.predicts and np.array_equal(first.target, second.target):
        # The labels of that time: against tonight's, spoiled ones would make the rival look bad.
        then = classes.number(rival_samples.targets[old])
        first, second = first._replace(target=then), second._replace(target=then)
    if len(new) < len(ours) or not np.array_equal(second.target, sides[1].target[new]):
        yield PairedSet(OLD_PART, first, second, candidate["group"][ours[new]], classes.names)


def alone(candidate: Scores, samples: Samples) -> PairedSet:
    """Tonight's samples that the candidate has not seen, with itself as the rival."""
    return next(paired_sets(candidate, candidate, samples, samples))


def pair(old: Array, new: Array) -> tuple[Array, Array]:
    """Positions of equal identities. Repeats, such as a graph's nodes, are paired in order."""
    order = np.argsort(new, kind="stable")
    first, end = (np.searchsorted(new[order], old, side=side) for side in ("left", "right"))
    old_order = np.argsort(old, kind="stable")
    repeat = np.empty(len(old), np.intp)
    repeat[old_order] = np.arange(len(old)) - np.searchsorted(old[old_order], old[old_order])
    matched = np.flatnonzero(first + repeat < end)
    return matched, order[(first + repeat)[matched]]


class _Classes(NamedTuple):
    names: list[str]
    places: dict[str, int]

    def number(self, labels: Array) -> Array:
        if labels.dtype.kind != "U":
            return labels.astype(np.float64)
        distinct, inverse = np.unique(labels, return_inverse=True)
        return np.array([self.places[name] for name in distinct.tolist()], np.intp)[inverse]


def _classes(candidate: Scores, rival: Scores, old_labels: Array) -> _Classes:
    """Tonight's classes, and then the rival's that are not just those in another spelling."""
    names = [*candidate.get("classes", np.empty(0)).tolist()]
    places = {category_key(name): at for at, name in enumerate(names)}
    places |= {name: at for at, name in enumerate(names)}
    for labels in (rival.get("classes"), rival.get("target"), candidate.get("target"), old_labels):
        if labels is not None and labels.dtype.kind == "U":
            for name in np.unique(labels).tolist():
                if name not in places:
                    places[name] = places.setdefault(category_key(name), len(names))
                    names += [name] * (places[name] == len(names))
    return _Classes(names, places)


def _unseen(scores: Scores, samples: Samples) -> Array:
    return ~np.isin(scores.get("seen_id", scores["own_id"]), samples.seen)


def _side(scores: Scores, rows: Array, classes: _Classes) -> Side:
    values = {k.removeprefix(VALUE): v[rows] for k, v in scores.items() if k.startswith(VALUE)}
    if "prediction" not in scores:
        nothing = np.empty((len(rows), 0))
        return Side(nothing, nothing, values)
    prediction = own = scores["prediction"][rows]
    if "classes" in scores:
        prediction = np.zeros((len(rows), len(classes.names)), own.dtype)
        for column, place in enumerate(classes.number(scores["classes"])):
            prediction[:, place] += own[:, column]
    return Side(classes.number(scores["target"][rows]), prediction, values)
