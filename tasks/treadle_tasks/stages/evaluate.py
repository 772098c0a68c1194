"""The stages `validate` and `test`: one split's metrics and plots, and for `test` the report."""

from pathlib import Path

import numpy as np

from treadle_tasks import inspection, layout
from treadle_tasks.data import Prepared, Splits, own_code, read_json, write_json
from treadle_tasks.recipes.custom import CustomRecipe
from treadle_tasks.reports import assessment, measures
from treadle_tasks.scoring import TrainedModel
from treadle_tasks.stages.runner import Job


def run(job: Job) -> None:
    """Write reports/STAGE.json and the stage's plots."""
    prepared, splits = Prepared(layout.PREPARED), Splits(layout.SPLITS)
    model = TrainedModel(layout.MODEL, use_gpu=job.params.resources.accelerator != "cpu")
    plots = job.output(layout.PLOTS / job.stage)
    found = None
    if isinstance(model.recipe, CustomRecipe):
        metrics = _evaluate_own(job, model, model.recipe, prepared.folder / own_code.FILES)
        bars = [{"metric": name, "value": value} for name, value in metrics.items()]
        write_json(plots / "metrics.json", bars)
    else:
        rows = splits.test if job.stage == "test" else splits.validation
        found = assessment.assess(model.card, prepared, rows, model.predict(prepared, rows))
        metrics = found.metrics
        write_json(plots / "confusion.json", found.pairs(), indent=None)
        write_json(plots / "calibration.json", found.calibration())
    write_json(job.output(layout.metrics_file(job.stage)), metrics)
    print(f"{job.stage}: {measures.in_words(metrics) or 'nothing was logged'}")
    if job.stage == "test":
        from treadle_tasks.reports import page

        text = page.render(model.card, prepared, splits, read_json(layout.CURVES), metrics, found)
        job.output(layout.REPORT).write_text(text, "utf-8")


def _evaluate_own(
    job: Job, model: TrainedModel, recipe: CustomRecipe, data_dir: Path
) -> dict[str, float]:
    # Many DataModules make their validation set only when they are set up for fitting.
    data = recipe.datamodule(data_dir, "fit" if job.stage == "validate" else job.stage)
    model.replay(data, job.stage)
    found = recipe.evaluate(model.path, data, job.stage, model.device.type)
    if found.scores:
        judged = found.scores["own_id"]
        np.savez(
            job.output(inspection.OWN_SAMPLES),
            allow_pickle=False,
            seen=np.unique(recipe.seen(found, data_dir)),
            judged=judged,
            targets=found.scores.get("target", np.zeros((len(judged), 0))),
            **{name: one for name, one in found.scores.items() if name.startswith(measures.VALUE)},
        )
    return found.metrics
