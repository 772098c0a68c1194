"""The stages `validate` and `test`: one split's metrics and plots, and for `test` the report."""

from treadle_tasks import layout
from treadle_tasks.data import Prepared, Splits, read_json, write_json
from treadle_tasks.recipes.custom import CustomRecipe
from treadle_tasks.reports import assessment
from treadle_tasks.scoring import TrainedModel
from treadle_tasks.stages.runner import Job


def run(job: Job) -> None:
    """Write reports/STAGE.json and the stage's plots."""
    prepared, splits = Prepared(layout.PREPARED), Splits(layout.SPLITS)
    model = TrainedModel(layout.MODEL, use_gpu=job.params.resources.accelerator != "cpu")
    plots = job.output(layout.PLOTS / job.stage)
    found = None
    if isinstance(model.recipe, CustomRecipe):
        metrics = model.recipe.evaluate(model.path, prepared, job.stage, model.device.type)
        bars = [{"metric": name, "value": value} for name, value in metrics.items()]
        write_json(plots / "metrics.json", bars)
    else:
        rows = splits.test if job.stage == "test" else splits.validation
        found = assessment.assess(model.card, prepared, rows, model.predict(prepared, rows))
        metrics = found.metrics
        write_json(plots / "confusion.json", found.pairs(), indent=None)
        write_json(plots / "calibration.json", found.calibration())
    write_json(job.output(layout.metrics_file(job.stage)), metrics)
    shown = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
    print(f"{job.stage}: {shown or 'nothing was logged'}")
    if job.stage == "test":
        from treadle_tasks.reports import page

        text = page.render(model.card, prepared, splits, read_json(layout.CURVES), metrics, found)
        job.output(layout.REPORT).write_text(text, "utf-8")
