"""The rules that decide whether a candidate replaces the champion."""

import math
from dataclasses import asdict, dataclass, field

from treadle_flows.promotion.comparison import LEAST_GROUPS, LEAST_SAMPLES, Comparison, Role
from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.pairing import OLD_PART, RELABELLED, TONIGHT
from treadle_flows.promotion.registry import Decision
from treadle_tasks.params import Promotion

_ROUNDING = 1e-9
# A small max_drop must not ask for more certainty than a test split of usual size can give.
_LEAST_DOUBT = 0.1
# From the 95% interval's half to the distance that chance exceeds, one way, once in twenty times.
_ONE_SIDED = 1.645 / 1.96


@dataclass
class Evidence:
    """The candidate against each rival; None where there is no such rival."""

    champion: int | None = None
    against_champion: list[Comparison] | None = None
    best: int | None = None
    """The best earlier champion, which may be the present one."""
    against_best: list[Comparison] | None = None
    best_is_gone: bool = False
    """Whether it can no longer answer, so that its level cannot be checked."""
    against_constant: list[Comparison] | None = None
    notes: list[str] = field(default_factory=list)


def judge(rules: Promotion, metric: Metric, score: float, evidence: Evidence) -> Decision:
    """The decision on a candidate whose figure on tonight's whole test split is `score`."""
    champion, best = f"version {evidence.champion}", f"version {evidence.best}"
    objection = _floor(rules, metric, score) or _against_constant(evidence.against_constant)
    if evidence.against_champion == []:
        objection = objection or _no_evidence(champion)
    objection = objection or _against(rules, champion, evidence.against_champion)
    objection = objection or _against(
        rules, f"{best}, the best earlier champion", evidence.against_best
    )
    if evidence.against_champion:
        praise = f"It is not worse than {champion}: {_figures(evidence.against_champion[0])}."
    else:
        first = "It is the first model, with" if evidence.champion is None else "It has"
        praise = f"{first} {metric.name} {score:.4g}."
    rivals = (
        (champion, evidence.against_champion),
        (best, evidence.against_best),
        ("a constant", evidence.against_constant),
    )
    is_best = evidence.best == evidence.champion
    against_best = evidence.against_champion if is_best else evidence.against_best
    return Decision(
        promoted=objection is None,
        reason=" ".join([objection or praise, *evidence.notes]),
        champion=evidence.champion,
        best=None if evidence.best_is_gone or _sets_new_level(against_best) else evidence.best,
        comparisons=[{"against": name, **asdict(one)} for name, of in rivals for one in of or ()],
    )


def _floor(rules: Promotion, metric: Metric, score: float) -> str | None:
    if not math.isfinite(score):
        return f"Its {metric.name} is not a finite number."
    if rules.floor is not None and metric.misses(score, rules.floor):
        return f"Its {metric.name} of {score:.4g} misses promotion.floor, {rules.floor:g}."
    return None


def _no_evidence(rival: str) -> str:
    return (
        f"There is no evidence to compare it with {rival}. That takes {LEAST_SAMPLES} test samples "
        f"that no compared model has trained on, in {LEAST_GROUPS} groups or more, and a metric "
        "that they can show. Add data, or raise split.test."
    )


def _against_constant(comparisons: list[Comparison] | None) -> str | None:
    if not comparisons:
        return None if comparisons is None else _no_evidence("a constant")
    main = comparisons[0]
    if not main.gain > _ROUNDING:
        return f"It is no better than a constant: {_figures(main)}."
    if not any(_bound(one, one.low) > 0 for one in comparisons):
        return f"It is no better than a constant by more than chance: {_figures(main)}."
    return None


def _against(rules: Promotion, rival: str, comparisons: list[Comparison] | None) -> str | None:
    if not comparisons:
        return None
    faults: dict[str, str] = {}
    for one in comparisons:
        if fault := _fault(rules, one):
            faults.setdefault(one.on, f"{_figures(one)}, {fault}")
    first = comparisons[0]
    if RELABELLED in faults:
        return (
            f"The samples that {rival} was judged on have changed: it scores {faults[RELABELLED]}. "
            "That points to drift or bad labels."
        )
    if faults:
        reason = f"It is worse than {rival}: {'; '.join(faults.values())}."
        if first.on == TONIGHT and first.gain > 0 and faults.keys() == {OLD_PART}:
            reason += (
                f" Yet it is better on {TONIGHT} ({first.candidate:.4g} against "
                f"{first.champion:.4g}), which points to drift or bad labels in the new data."
            )
        return reason
    for one in comparisons:
        counts = one is first or (one.role is Role.BALANCE and one.gain < -rules.max_drop / 2)
        doubt = max(2 * rules.max_drop, _LEAST_DOUBT)
        if counts and one.on == TONIGHT and one.low is not None and one.low < -doubt:
            return (
                f"It may be much worse than {rival}: {_figures(one)}, where {one.samples:,} "
                f"samples leave room for a fall of {-one.low:.2g}. Add data, or raise split.test."
            )
    return None


def _fault(rules: Promotion, one: Comparison) -> str | None:
    if one.role is Role.LOST_CLASS:
        return "so that it has lost a class"
    # Every further look is another chance of a false alarm, so it must not be chance.
    is_first_look = one.role is Role.MAIN and one.on != OLD_PART
    has_fallen = not one.gain >= -rules.max_drop - _ROUNDING  # Written so that NaN fails.
    if has_fallen and (is_first_look or not _bound(one, one.high) >= 0):
        return "a fall of more than promotion.max_drop"
    # A logged metric has no interval, so it is taken at its word.
    at_best = one.gain if one.high is None else one.high
    if one.role is Role.MAIN and at_best < -rules.tolerance - _ROUNDING:
        return "which is beyond promotion.tolerance"
    return None


def _sets_new_level(comparisons: list[Comparison] | None) -> bool:
    """Whether the candidate is surely better than the best. Luck would set too high a bar."""
    if not comparisons:
        return True
    is_better = any((one.gain if one.low is None else one.low) > 0 for one in comparisons)
    has_lost = any(
        one.gain < 0 if one.role is Role.MAIN else _bound(one, one.high) < 0 for one in comparisons
    )
    return is_better and not has_lost


def _bound(one: Comparison, end: float | None) -> float:
    """The gain's one-sided 95% bound, on the side of this end of its interval."""
    return one.gain if end is None else one.gain + (end - one.gain) * _ONE_SIDED


def _figures(one: Comparison) -> str:
    return f"{one.metric} {one.candidate:.4g} against {one.champion:.4g} on {one.on}"
