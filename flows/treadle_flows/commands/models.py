"""`treadle models`."""

import json
import math
from contextlib import suppress
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console
from rich.table import Table

from treadle.errors import ConfigurationError
from treadle.version import __version__
from treadle_flows.promotion import registry, retrieval
from treadle_flows.promotion.housekeeping import open_registry
from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.registry import Registry, Version
from treadle_flows.runs import applying
from treadle_flows.runs.checkout import Checkout
from treadle_tasks import layout
from treadle_tasks.params import Promotion

_BAR_WIDTH = 12


def main(
    *,
    as_json: Annotated[bool, Parameter(name="--json", negative="")] = False,
    fetch: int | None = None,
    apply: str | None = None,
    report: int | None = None,
) -> None:
    """List the registered models, with the trend of their test scores.

    Parameters
    ----------
    as_json
        Print every version's whole record.
    fetch
        Bring this version, with its code and data, into the project as a DVC experiment.
    apply
        Replace the project's files and data with those of this DVC experiment. Uncommitted work
        is first saved as another experiment.
    report
        Download this version's HTML report.
    """
    checkout = Checkout()
    models = open_registry(checkout)
    if fetch is not None:
        version = models.version(fetch)
        name = retrieval.as_experiment(checkout, models, version)
        print(f"Version {fetch} is now the DVC experiment {name}. Next:\n")
        print(f"  treadle models --apply {name}    # its code, parameters, data and outputs")
        if version.treadle != __version__:
            print(f"  treadle refresh    # or install Treadle {version.treadle} for equal weights")
        print("  dvc repro --force --single-item fit    # train it again")
    elif apply is not None:
        applying.apply(checkout, models.store, apply)
    elif report is not None:
        path = checkout.root / layout.WORK / f"report-{report}.html"
        models.fetch(models.version(report), registry.REPORT, path)
        print(path)
    elif as_json:
        print(json.dumps(_records(models), indent=2))
    elif records := _records(models):
        Console(markup=False, highlight=False).print(_table(records))
    else:
        train = checkout.deployments.address("train")
        print(f"No model is registered yet. Deployed runs add them: {train}.")


def _records(models: Registry) -> list[dict[str, Any]]:
    champions = [reign.version for reign in models.reigns()]
    decisions, is_pruned = models.decisions(), models.fates()

    def describe(version: Version) -> dict[str, Any]:
        number, decision = version.version, decisions.get(version.version)
        is_champion = [number] == champions[-1:]
        if number in champions:
            status = "champion" if is_champion else "past champion"
        elif decision is None:
            status = "not judged"
        else:
            status = "pruned" if is_pruned.get(number) else "refused"
        return {
            "version": number,
            "champion": is_champion,
            "status": status,
            **version.model_dump(mode="json", exclude={"source_pin", "data", "run", "folder"}),
            "rows": version.data["rows"] if version.data else None,
            "decision": decision.model_dump(mode="json") if decision else None,
            "snapshot": models.store.locate(version.file(registry.SNAPSHOT)),
        }

    return [describe(version) for version in models.versions()]


def _table(records: list[dict[str, Any]]) -> Table:
    latest = records[-1]
    metric = Metric(next(iter(latest["metrics"]), "score"), maximise=True)
    with suppress(ConfigurationError):
        rules = Promotion.model_construct(**latest["parameters"]["promotion"])
        metric = Metric.choose(rules, latest["metrics"])
    values = [metric.value(record["metrics"]) for record in records]
    known = [value for value in values if math.isfinite(value)] or [0]
    low, span = min(known), max(known) - min(known)
    table = Table("version", "status", "trained (UTC)", "rows", metric.name, "trend", box=None)
    for record, value in zip(records, values, strict=True):
        share = (value - low) / span if span else 1
        table.add_row(
            str(record["version"]),
            record["status"],
            record["created"][:16].replace("T", " "),
            f"{record['rows']:,}" if record["rows"] else "",
            f"{value:.4g}",
            "#" * (1 + round(share * (_BAR_WIDTH - 1))) if math.isfinite(value) else "",
            style="bold" if record["champion"] else None,
        )
    return table
