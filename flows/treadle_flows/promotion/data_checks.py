"""Comparing tonight's data with the champion's, before any training."""

import math
from collections.abc import Iterator, Mapping

from treadle_tasks.data import Json
from treadle_tasks.data.columns import category_key, column_key

_SHIFT_IN_DEVIATIONS = 0.25
_SPREAD_FACTOR = 1.5
_SHARE_MOVED = 0.1
_STANDARD_ERRORS = 3


def problems(old: Json, new: Json, max_row_loss: float) -> list[str]:
    """What forbids training on the new data. Both are `inspection.data_summary`."""
    found = []
    for name, before, now in _columns(old, new):
        if now is None:
            found.append(f"the column {name!r} is gone")
        elif now["missing"] == 1 and before["missing"] < 1:
            found.append(f"the column {name!r} is now empty")
        elif now["kind"] != before["kind"] and before["missing"] < 1:
            found.append(f"the column {name!r} was a {before['kind']} and is now a {now['kind']}")
        elif "unit" in before and now.get("unit", before["unit"]) != before["unit"]:
            found.append(f"the column {name!r} was in {before['unit']} and is now in {now['unit']}")
    if bool(old["classes"]) != bool(new["classes"]):
        held, now_is = ("classes", "numbers") if old["classes"] else ("numbers", "classes")
        found.append(f"the target held {held} and now holds {now_is}")
    else:
        present = {category_key(name) for name, count in new["classes"].items() if count}
        found += [
            f"the class {name!r} has vanished"
            for name, count in old["classes"].items()
            if count and category_key(name) not in present
        ]
    # Of a user's own DataModule, only splits with a length are counted.
    was, sizes = old.get("sizes", {}), new.get("sizes", {})
    found += [f"the {name} split is gone, or has no length" for name in was if name not in sizes]
    counts = {"rows": (old["rows"], new["rows"])}
    if "train" in was and "train" in sizes:
        counts["training rows"] = was["train"], sizes["train"]
    losses = [
        f"{left:,} {what} are left of {had:,}, a loss of more than {max_row_loss:.0%} "
        "(promotion.max_row_loss)"
        for what, (had, left) in counts.items()
        if had - left > max_row_loss * had
    ]
    return found + losses[:1]


def drift(old: Json, new: Json) -> list[str]:
    """Changes worth a look: large enough to matter, and too large for chance."""
    noise = _STANDARD_ERRORS * math.sqrt(1 / max(1, old["rows"]) + 1 / max(1, new["rows"]))
    found = []
    for name, before, now in _columns(old, new):
        if now is not None:
            found += [f"{name}: {change}" for change in _changes(before, now, noise)]
    known = set(map(column_key, old["columns"]))
    found += [f"{name}: a new column" for name in new["columns"] if column_key(name) not in known]
    known_classes = set(map(category_key, old["classes"]))
    found += [f"a new class, {c}" for c in new["classes"] if category_key(c) not in known_classes]
    shares = [{name: n / one["rows"] for name, n in one["classes"].items()} for one in (old, new)]
    return found + [f"classes: {change}" for change in _moved_shares(shares[0], shares[1], noise)]


def _columns(old: Json, new: Json) -> Iterator[tuple[str, Json, Json | None]]:
    by_key = {column_key(name): column for name, column in new["columns"].items()}
    for name, column in old["columns"].items():
        yield name, column, by_key.get(column_key(name))


def _changes(before: Json, now: Json, noise: float) -> Iterator[str]:
    if abs(now["missing"] - before["missing"]) > max(_SHARE_MOVED, noise / 2):
        yield f"missing values went from {before['missing']:.0%} to {now['missing']:.0%}"
    if "shares" in before and "shares" in now:
        yield from _moved_shares(before["shares"], now["shares"], noise)
    # Dates move forward by nature.
    elif before["kind"] == "number" and "mean" in before and "mean" in now:
        if abs(now["mean"] - before["mean"]) > max(_SHIFT_IN_DEVIATIONS, noise) * before["std"]:
            yield f"the mean went from {before['mean']:.4g} to {now['mean']:.4g}"
        low, high = sorted([before["std"], now["std"]])
        if high > low * max(_SPREAD_FACTOR, 1 + noise):
            yield f"the standard deviation went from {before['std']:.4g} to {now['std']:.4g}"


def _moved_shares(old: Mapping[str, float], new: Mapping[str, float], noise: float) -> list[str]:
    before, now = ({category_key(k): share for k, share in one.items()} for one in (old, new))
    names = {category_key(name): name for name in (*old, *new)}
    return [
        f"{name} went from {before.get(key, 0):.0%} to {now.get(key, 0):.0%}"
        for key, name in names.items()
        if abs(now.get(key, 0) - before.get(key, 0)) > max(_SHARE_MOVED, noise / 2)
    ]
