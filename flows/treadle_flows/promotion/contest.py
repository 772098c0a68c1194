"""Putting a night's version before the gate, and acting on the decision."""

import math

from treadle_flows.promotion import comparison, gate, pairing
from treadle_flows.promotion.answers import Answer, ask
from treadle_flows.promotion.comparison import LEAST_SAMPLES, LOGGED, Comparison, Role
from treadle_flows.promotion.gate import Evidence
from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.registry import Decision, Registry, Reign, Version
from treadle_flows.runs.deployed import DeployedRun
from treadle_tasks.errors import StageError
from treadle_tasks.orchestration.stage_tasks import log


def contest(run: DeployedRun, models: Registry, candidate: Version) -> Decision:
    """Judge the candidate against whoever is champion at the moment of the change."""
    while True:
        reign = models.reign()
        if reign and reign.version == candidate.version:  # By an attempt that then crashed.
            decision = Decision(promoted=True, reason=reign.reason)
            break
        decision = _decide(run, models, candidate, reign)
        if not decision.promoted:
            break
        if models.promote(candidate.version, decision.reason, reign, decision.best):
            break
        log("The champion changed during the comparison, so it is made again.")
    models.decide(candidate.version, decision)
    return decision


def _decide(
    run: DeployedRun, models: Registry, candidate: Version, reign: Reign | None
) -> Decision:
    rules = run.params.promotion
    metric = Metric.choose(rules, candidate.metrics)
    numbers = dict.fromkeys([reign.version, reign.best or reign.version] if reign else [])
    ours, *rivals = ask(run, models, [candidate, *map(models.version, numbers)])
    if ours.broken or ours.unscored:
        cause = ours.broken or ours.unscored
        reason = f"It does not work as it is stored. {cause}"
        return Decision(promoted=False, reason=reason, champion=reign.version if reign else None)
    if rivals and rivals[0].unscored and not rivals[0].version.is_custom:
        raise StageError(
            f"Versions {candidate.version} and {rivals[0].version.version} could not be compared. "
            f"{rivals[0].unscored} To use the new one: treadle promote {candidate.version}"
        )
    decision = gate.judge(
        rules, metric, metric.value(candidate.metrics), weigh(metric, ours, rivals)
    )
    return decision.model_copy(update={"champion_is_broken": bool(rivals and rivals[0].broken)})


def weigh(metric: Metric, ours: Answer, rivals: list[Answer]) -> Evidence:
    """Compare the candidate with its rivals: the champion, then any better earlier one."""
    evidence = Evidence()
    if rivals:
        champion, best = rivals[0], rivals[-1]
        evidence.champion, evidence.best = champion.version.version, best.version.version
        evidence.best_is_gone = bool(best.broken or best.unscored)
        paired = _paired(metric, ours, champion)
        # One that gives no answers must not hold its place by a lucky figure.
        role = Role.GUARD if champion.broken else Role.MAIN
        logged = _logged(metric, ours, champion, role)
        evidence.against_champion = logged if paired is None else paired
        if best is not champion:
            paired = _paired(metric, ours, best)
            logged = _logged(metric, ours, best, Role.GUARD)
            evidence.against_best = logged if paired is None else paired
    for one in rivals:
        if cause := one.broken or one.unscored:
            number = one.version.version
            evidence.notes.append(f"Version {number} is compared by its old figure. {cause}")
    if (not rivals or rivals[0].broken) and ours.scores and ours.samples:
        alone = pairing.alone(ours.scores, ours.samples)
        evidence.against_constant = comparison.against_constant(metric, alone)
    return evidence


def _paired(metric: Metric, ours: Answer, theirs: Answer) -> list[Comparison] | None:
    if not (ours.scores and ours.samples and theirs.scores and theirs.samples):
        return None
    sets = list(pairing.paired_sets(ours.scores, theirs.scores, ours.samples, theirs.samples))
    if not (sets and comparison.can_pair(metric, sets[0])):
        return None
    found = [comparison.compare(metric, both) for both in sets]
    return [one for each in found for one in each] if found[0] else []


def _logged(metric: Metric, ours: Answer, theirs: Answer, role: Role) -> list[Comparison]:
    new, old = (metric.value(one.version.metrics) for one in (ours, theirs))
    gain = metric.gain(new, old, old)
    sizes = [one.version.test_size for one in (ours, theirs)]
    if not math.isfinite(gain) or any(size and size < LEAST_SAMPLES for size in sizes):
        return []
    return [Comparison(LOGGED, metric.name, role, new, old, gain)]
