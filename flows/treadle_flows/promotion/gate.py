"""The rules that decide whether a candidate replaces the champion."""

import math
from dataclasses import asdict

from treadle_flows.promotion.comparison import OLD_PART, TONIGHT, Comparison
from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.registry import Decision
from treadle_tasks.params import Promotion

_ROUNDING = 1e-9


def judge(
    rules: Promotion,
    metric: Metric,
    score: float,
    champion: int | None,
    comparisons: list[Comparison],
) -> Decision:
    """The decision on a candidate whose figure on tonight's whole test split is `score`."""
    objection = _floor(rules, metric, score)
    if champion is None:
        reason = objection or f"It is the first model, with {metric.name} {score:.4g}."
    else:
        objection = objection or _against_champion(rules, metric, champion, comparisons)
        reason = objection or (
            f"It is not worse than version {champion}: {_figures(metric, comparisons[0])}."
        )
    return Decision(
        promoted=objection is None,
        reason=reason,
        champion=champion,
        comparisons=[{"metric": metric.name, **asdict(one)} for one in comparisons],
    )


def _floor(rules: Promotion, metric: Metric, score: float) -> str | None:
    if not math.isfinite(score):
        return f"Its {metric.name} is not a finite number."
    if rules.floor is not None and metric.misses(score, rules.floor):
        return f"Its {metric.name} of {score:.4g} misses promotion.floor, {rules.floor:g}."
    return None


def _against_champion(
    rules: Promotion, metric: Metric, champion: int, comparisons: list[Comparison]
) -> str | None:
    if not comparisons:
        return (
            f"It cannot be compared with version {champion}: they share no metric, or no test "
            "sample that neither has trained on."
        )
    faults = {one.on: fault for one in comparisons if (fault := _fault(rules, metric, one))}
    if not faults:
        return None
    reason = f"It is worse than version {champion}: {'; '.join(faults.values())}."
    tonight = comparisons[0]
    if tonight.on == TONIGHT and tonight.gain > 0 and OLD_PART in faults:
        reason += (
            f" Yet it is better on {TONIGHT} ({tonight.candidate:.4g} against "
            f"{tonight.champion:.4g}), which points to drift or bad labels in the new data."
        )
    return reason


def _fault(rules: Promotion, metric: Metric, one: Comparison) -> str | None:
    if not one.gain >= -rules.max_drop - _ROUNDING:  # Written so that NaN fails.
        return f"{_figures(metric, one)}, a fall of more than promotion.max_drop"
    # A logged metric has no interval, so it is taken at its word.
    if (one.gain if one.high is None else one.high) < -rules.tolerance - _ROUNDING:
        return f"{_figures(metric, one)}, which is beyond promotion.tolerance"
    return None


def _figures(metric: Metric, one: Comparison) -> str:
    return f"{metric.name} {one.candidate:.4g} against {one.champion:.4g} on {one.on}"
