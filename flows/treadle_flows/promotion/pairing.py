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
RELABELLED = "its old samples, tonight and when it was judged"
"""The rival against itself, which shows changed labels where a Module gives no targets."""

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
    if (rows := _matching_rows(candidate, rival)) is None:
        return
    ours, theirs = rows
    unseen = _unseen(candidate, candidate_samples)[ours] & _unseen(rival, rival_samples)[theirs]
    ours, theirs = ours[unseen], theirs[unseen]
    classes = _classes(candidate, rival, rival_samples.targets)
    sides = _side(candidate, ours, classes), _side(rival, theirs, classes)
    yield PairedSet(TONIGHT, *sides, candidate["group"][ours], classes.names)

    old, new = pair(rival_samples.judged, rival["own_id"][theirs])
    first, second = _side(candidate, ours[new], classes), _side(rival, theirs[new], classes)
    groups = candidate["group"][ours[new]]
    if first.predicts and second.predicts:
        # The labels of that time: against tonight's, spoiled ones would make the rival look bad.
        then = classes.number(rival_samples.targets[old])
        if len(new) == len(ours) and np.array_equal(then, second.target):
            return
        if len(new) and first.target.shape == then.shape:
            first = first._replace(target=_translate(then, sides[1].target, sides[0].target))
            second = second._replace(target=then)
    yield PairedSet(OLD_PART, first, second, groups, classes.names)
    if rival_samples.values:
        before = {k.removeprefix(VALUE): v[old] for k, v in rival_samples.values.items()}
        nothing = np.empty((len(old), 0))
        now, earlier = (Side(nothing, nothing, values) for values in (second.values, before))
        yield PairedSet(RELABELLED, now, earlier, groups, [])


def _matching_rows(candidate: Scores, rival: Scores) -> tuple[Array, Array] | None:
    """None if two versions of a user's DataModule give samples that cannot be matched."""
    ours, theirs = pair(candidate["id"], rival["id"])
    sizes = len(candidate["id"]), len(rival["id"])
    if 2 * len(ours) >= min(sizes):
        return ours, theirs
    # The same samples in other units, or under another vocabulary.
    is_same_split = sizes[0] == sizes[1] and all(x.get("is_tonights") for x in (candidate, rival))
    return (np.arange(sizes[0]), np.arange(sizes[0])) if is_same_split else None


def _translate(labels: Array, theirs: Array, ours: Array) -> Array:
    """A rival's labels as the candidate's DataModule numbers or scales them, going by tonight's."""
    if np.array_equal(theirs, ours):
        return labels
    if labels.ndim == 1:
        places = np.arange(max(labels.max(), theirs.max()) + 1)
        places[theirs] = ours
        return places[labels]
    columns = []
    for wanted, known, equal in zip(labels.T, theirs.T, ours.T, strict=True):
        # A straight line, and what is left of a transformation that bends.
        line, order = np.poly1d(np.polyfit(known, equal, int(np.ptp(known) > 0))), np.argsort(known)
        columns.append(line(wanted) + np.interp(wanted, known[order], (equal - line(known))[order]))
    return np.stack(columns, 1)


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
