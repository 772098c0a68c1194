"""Having registered versions answer, each in a process of its own and from its own files."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from treadle_flows.promotion.pairing import Scores
from treadle_flows.promotion.recording import samples_of
from treadle_flows.promotion.registry import DamagedVersionError, Registry, Version
from treadle_flows.promotion.samples import Samples
from treadle_flows.promotion.sealed import unpacked
from treadle_flows.runs.deployed import DeployedRun
from treadle_tasks import layout
from treadle_tasks.data import Json, write_json


@dataclass(frozen=True)
class Answer:
    """What came of loading a version, and of scoring it on tonight's test split."""

    version: Version
    scores: Scores | None = None
    samples: Samples | None = None
    broken: str | None = None
    """Why it cannot be loaded, or no longer gives its stored outputs."""
    unscored: str | None = None
    """Why it cannot take tonight's data."""


def ask(
    run: DeployedRun, models: Registry, versions: list[Version], score: bool = True
) -> list[Answer]:
    """Load and replay the versions, and with `score` run them on tonight's test split."""
    answers, requests = {}, {}
    with ExitStack() as stack:
        for one in versions:
            try:
                samples = samples_of(models, one) if score else None
                files = stack.enter_context(unpacked(models, one, run.root))
            except DamagedVersionError as error:
                answers[one.version] = Answer(one, broken=str(error))
                continue
            answers[one.version] = Answer(one, samples=samples)
            places = {"model": str(files.path), "home": str(files.home), "name": files.name}
            requests[one.version] = places | {"score": samples is not None}
        replies = _carry_out(run, list(requests.values()))
    for number, reply in zip(requests, replies, strict=True):
        failures = {key: str(reply.pop(key)) for key in ("broken", "unscored") if key in reply}
        answers[number] = Answer(
            answers[number].version, reply, answers[number].samples, **failures
        )
    return list(answers.values())


def logged_names(run: DeployedRun, wanted: str) -> list[str] | None:
    """What the test step of a user's Module logs, if that can be found out before training."""
    (reply,) = _carry_out(run, [{"metric": wanted}])
    return reply["names"].tolist() if reply else None


def _carry_out(run: DeployedRun, requests: list[Json]) -> list[dict[str, np.ndarray]]:
    (run.root / layout.WORK).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=run.root / layout.WORK) as scratch:
        outputs = {f"{scratch}/{at}.json": f"{scratch}/{at}.npz" for at in range(len(requests))}
        for path, request in zip(outputs, requests, strict=True):
            write_json(Path(path), request)
        if outputs:
            run.call_with_gpus(1, "score", outputs=outputs)
        replies = []
        for path in outputs.values():
            with np.load(path, allow_pickle=False) as arrays:
                replies.append(dict(arrays))
        return replies
