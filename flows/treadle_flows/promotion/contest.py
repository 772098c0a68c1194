"""Putting a night's version before the gate, and acting on the decision."""

import math
from pathlib import Path

import numpy as np

from treadle_flows.promotion import gate
from treadle_flows.promotion.comparison import LOGGED, PER_SAMPLE_METRICS, Comparison, compare
from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.recording import samples_of
from treadle_flows.promotion.registry import Decision, Registry, Version
from treadle_flows.runs.deployed import DeployedRun
from treadle_tasks import layout
from treadle_tasks.errors import StageError
from treadle_tasks.orchestration.stage_tasks import log


def contest(run: DeployedRun, models: Registry, candidate: Version) -> Decision:
    """Judge the candidate against whoever is champion at the moment of the change."""
    rules = run.params.promotion
    metric = Metric.choose(rules, candidate.metrics)
    while True:
        reign = models.reign()
        if reign and reign.version == candidate.version:  # By an attempt that then crashed.
            decision = Decision(promoted=True, reason=reign.reason)
            break
        champion = reign.version if reign else None
        comparisons = [] if champion is None else _compare(run, models, metric, candidate, champion)
        decision = gate.judge(rules, metric, metric.value(candidate.metrics), champion, comparisons)
        if not decision.promoted or models.promote(candidate.version, decision.reason, reign):
            break
        log("The champion changed during the comparison, so it is made again.")
    models.decide(candidate.version, decision)
    return decision


def _compare(
    run: DeployedRun, models: Registry, metric: Metric, candidate: Version, rival: int
) -> list[Comparison]:
    champion = models.version(rival)
    ours, theirs = samples_of(models, candidate), samples_of(models, champion)
    if ours is None or theirs is None or metric.name not in PER_SAMPLE_METRICS:
        new, old = metric.value(candidate.metrics), metric.value(champion.metrics)
        gain = metric.gain(new, old, old)
        return [Comparison(LOGGED, new, old, gain)] if math.isfinite(gain) else []

    folder = run.root / layout.WORK / "gate"
    paths = [models.fetch_model(version, folder) for version in (candidate, champion)]
    outputs = {str(path): str(path.with_suffix(".npz")) for path in paths}
    try:
        run.call_with_gpus(1, "score", outputs=outputs)
    except StageError as error:
        raise StageError(
            f"Versions {candidate.version} and {rival} could not be compared. "
            f"{str(error).splitlines()[-1]} To use the new one: treadle promote {candidate.version}"
        ) from None
    return compare(metric, _scores(paths[0]), _scores(paths[1]), ours, theirs)


def _scores(model: Path) -> dict[str, np.ndarray]:
    with np.load(model.with_suffix(".npz"), allow_pickle=False) as arrays:
        return dict(arrays)
