"""The flow `nightly`: train if anything is new, and decide whether the result takes over."""

from datetime import UTC, datetime
from pathlib import Path

from prefect import flow
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import State, StateType
from prefect.states import Completed

from treadle import storage
from treadle_flows import artifacts
from treadle_flows.promotion import answers, data_checks, registry
from treadle_flows.promotion.contest import contest
from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.night_report import NightReport
from treadle_flows.promotion.notification import notify, reporting_failure
from treadle_flows.promotion.recording import earlier_attempt, open_run, record
from treadle_flows.promotion.registry import Registry, Version
from treadle_flows.runs.deployed import DeployedRun
from treadle_flows.scheduling import liveness
from treadle_flows.scheduling.api import ask, client, this_run
from treadle_tasks import inspection, layout
from treadle_tasks.data import Splits
from treadle_tasks.errors import DataError, StageError


@flow(persist_result=False)
def nightly(project: str = ".") -> State[None]:
    """Retrain on new data, and promote the model if it passes the gate."""
    root = Path(project)

    def work() -> State[None]:
        with reporting_failure(root, "nightly"):
            ask(_stand_in_for_missed_nights)
            with open_run(root, {}) as (run, models):
                return _night(run, models)

    return liveness.supervise(work)


def _night(run: DeployedRun, models: Registry) -> State[None]:
    reign = models.reign()
    champion = models.version(reign.version) if reign else None
    start = champion if run.params.promotion.warm_start else None
    if start:
        _start_from(run, models, start)
    run.refresh()
    run.run_stages("prepare_data", "setup")
    weights = run.params.model.init_from if start else None
    inputs = run.dvc.call("fingerprint", stage="fit", without_start=weights)

    candidate = earlier_attempt(run, models, inputs)
    if candidate is None and (same := _already_judged(run, models, champion, inputs)):
        _check_champion(run, models, champion)
        message = f"The data, parameters and code are those of version {same.version}."
        artifacts.publish(run.checkout.name, "nightly", f"# Unchanged\n\n{message}")
        return Completed(name="Unchanged", message=message)
    drift = _check_data(run, champion)
    _check_metric(run)
    run.run_stages("fit", "validate", "test")
    candidate = candidate or record(run, models, "nightly", inputs, start)
    report = NightReport(candidate, contest(run, models, candidate), drift)
    _tell(run, report)
    return Completed(name=report.outcome, message=report.summary)


def _stand_in_for_missed_nights() -> None:
    """This run sees today's data, so scheduled runs that are also due have nothing to do."""
    this = this_run()
    if this.deployment_id is None:
        return
    due = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [this.deployment_id]},
            "state": {"type": {"any_": [StateType.SCHEDULED]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
    )
    for run in client().read_flow_runs(flow_run_filter=due):
        if run.auto_scheduled:
            message = f"A missed night, made up for by the run {this.name}."
            client().set_flow_run_state(run.id, Completed(name="Skipped", message=message))


def _start_from(run: DeployedRun, models: Registry, champion: Version) -> None:
    model = models.fetch_model(champion, run.root / layout.WORK)
    storage.copy(model, run.root / champion.as_start())
    run.override({"model.init_from": champion.as_start()})


def _already_judged(
    run: DeployedRun, models: Registry, champion: Version | None, inputs: str
) -> Version | None:
    """The version that tonight would only repeat: the champion, or the last one judged."""
    if champion and champion.inputs == inputs:
        return champion
    if not (decisions := models.decisions()):
        return None
    last = models.version(max(decisions))
    rules = run.params.promotion.model_dump(mode="json", exclude={"notify", "keep"})
    # New rules give a refused model another chance. A roll-back stands.
    has_same_rules = rules.items() <= last.parameters["promotion"].items()
    is_settled = decisions[last.version].promoted or has_same_rules
    return last if last.inputs == inputs and is_settled else None


def _check_champion(run: DeployedRun, models: Registry, champion: Version | None) -> None:
    """A package may have changed under it, though nothing in the project has."""
    if champion and champion.sealed:
        (answer,) = answers.ask(run, models, [champion], score=False)
        if answer.broken:
            raise StageError(
                f"The champion cannot be used. {answer.broken} To replace it, change trainer.seed "
                "for the next night, or choose another version with `treadle promote`."
            )


def _check_metric(run: DeployedRun) -> None:
    """Stop before training if the gate would have nothing to go by."""
    rules = run.params.promotion
    if run.params.data.recipe != "custom":
        run.params.check_metric(Splits(run.root / layout.SPLITS).summary["task"])
    elif (names := answers.logged_names(run, rules.metric)) is not None:
        Metric.choose(rules, dict.fromkeys(names, 0.0))


def _check_data(run: DeployedRun, champion: Version | None) -> list[str]:
    """Stop on broken data; returns what has drifted."""
    data = inspection.data_summary(run.root)
    if champion is None or champion.data is None:
        return []
    if problems := data_checks.problems(champion.data, data, run.params.promotion.max_row_loss):
        raise DataError(
            f"Stopped before training. Against the data of version {champion.version}, "
            f"{'; '.join(problems)}. Mend the source. If the change is meant, run "
            f"{run.checkout.deployments.address('train')} and `treadle promote` its version."
        )
    return data_checks.drift(champion.data, data)


def _tell(run: DeployedRun, report: NightReport) -> None:
    page = run.root / layout.WORK / registry.REPORT
    original = (run.root / layout.REPORT).read_bytes().decode()
    storage.write_bytes(page, report.add_to(original).encode())
    name = report.version.file(registry.REPORT)
    run.store.upload(page, name)
    artifacts.publish(run.checkout.name, "nightly", report.markdown(run.store.locate(name)))
    if not report.decision.promoted or report.decision.champion_is_broken:
        notify(run.checkout.root, report.outcome, report.summary)
