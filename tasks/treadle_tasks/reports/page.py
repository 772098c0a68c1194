"""reports/report.html: one page that loads nothing and runs no script."""

import base64
import io
import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import jinja2
import numpy as np

from treadle_tasks.data import Json, Prepared, Splits
from treadle_tasks.data.images import as_image
from treadle_tasks.recipes import Card
from treadle_tasks.reports import charts, measures
from treadle_tasks.reports.assessment import Assessment, Classification, Regression
from treadle_tasks.reports.charts import Chart, Point, chart

_MISTAKES = 12
_MAX_DOTS = 1500
_MAX_MATRIX_CLASSES = 30
_MAX_SHOWN_COLUMNS = 12


def render(
    card: Card,
    prepared: Prepared,
    splits: Splits,
    curves: list[Json],
    metrics: dict[str, float],
    found: Assessment | None,
) -> str:
    """The page for a model's results on the test split. `found` is None for a user's own Module."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": _figure, "setting": _setting, "tick": _tick}
    classified = found if isinstance(found, Classification) else None
    fits_matrix = classified and len(card.classes) <= _MAX_MATRIX_CLASSES
    return environment.get_template("report.html.j2").render(
        card=card,
        frame=charts,
        summary=splits.summary,
        params=card.params | {"data": prepared.options},
        metrics=measures.beside_constants(metrics),
        curves=_curves(curves),
        charts=_charts(found),
        per_class=classified.per_class() if classified else None,
        confusion=classified.confusion().tolist() if classified and fits_matrix else None,
        mistakes=[_mistake(found, prepared, at) for at in found.worst(_MISTAKES)] if found else [],
    )


def _curves(epochs: list[Json]) -> list[Chart]:
    """A chart for each quantity, with its training and validation curves together."""
    quantities: dict[str, dict[str, list[Point]]] = {}
    for record in epochs:
        for name, value in record.items():
            if name not in ("epoch", "step", "monitored") and not name.endswith("_step"):
                quantity = re.sub(r"^(train|val)[_/]|_epoch$", "", name)
                curve = quantities.setdefault(quantity, {}).setdefault(name, [])
                curve.append((record["epoch"], value))
    return [chart(name.capitalize(), ("epoch", name), found) for name, found in quantities.items()]


def _charts(found: Assessment | None) -> list[Chart]:
    def line(bins: list[Json]) -> dict[str, list[Point]]:
        return {"": [(each["predicted"], each["actual"]) for each in bins]}

    if isinstance(found, Classification):
        labels = ("confidence", "share that is right")
        return [chart("Calibration", labels, line(found.calibration()), ideal="equal")]
    if not isinstance(found, Regression):
        return []
    shown = np.unique(np.linspace(0, found.actual.size - 1, _MAX_DOTS).astype(int))
    predicted, actual = found.predictions.values.ravel()[shown], found.actual.ravel()[shown]
    pairs = {"": list(zip(predicted, actual, strict=True))}
    residuals = {"": list(zip(predicted, actual - predicted, strict=True))}
    means = ("mean predicted", "mean actual")
    return [
        chart("Predicted and actual", ("predicted", "actual"), pairs, dots=True, ideal="equal"),
        chart("Residuals", ("predicted", "actual − predicted"), residuals, dots=True, ideal="zero"),
        chart("Calibration", means, line(found.calibration()), ideal="equal"),
        chart("Error by spread", ("spread", "mean absolute error"), line(found.error_by_spread())),
    ]


def _mistake(found: Assessment, prepared: Prepared, at: int) -> Json:
    predictions, card = found.predictions, found.card
    sample = predictions.sample[at]
    mistake: Json = {"origin": prepared.origin(sample), "picture": None, "cells": {}}
    if isinstance(found, Classification):
        predicted = f"{card.classes[found.predicted[at]]} ({found.confidence[at]:.0%})"
        mistake |= {"actual": card.classes[found.actual[at]], "predicted": predicted}
    else:
        for key, values in (("actual", found.actual), ("predicted", predictions.values)):
            mistake[key] = ", ".join(map(_figure, values[at].tolist()))
    if card.recipe == "images":
        image, file = as_image(prepared["inputs"][sample]), io.BytesIO()
        image.thumbnail((128, 128))
        image.save(file, "PNG")
        mistake["picture"] = base64.b64encode(file.getvalue()).decode()
    elif card.recipe == "graphs":
        mistake["origin"] += f", node {at - np.searchsorted(predictions.sample, sample)}"
    else:
        cells = zip(prepared.manifest["columns"], prepared["inputs"][sample].tolist(), strict=True)
        for column, cell in list(cells)[:_MAX_SHOWN_COLUMNS]:
            mistake["cells"][column["name"]] = _cell(column, cell)
    return mistake


def _cell(column: Json, cell: float) -> str:
    if np.isnan(cell):
        return ""
    if column["kind"] == "category":
        return next((name for name, code in column["categories"].items() if code == cell), "(rare)")
    if column["kind"] == "date":
        moment = datetime.fromtimestamp(0, UTC) + timedelta(seconds=cell)
        return f"{moment:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
    return f"{cell:.10g}"


def _figure(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def _tick(value: float) -> str:
    for size, unit, start in ((1e9, "G", 1e9), (1e6, "M", 1e6), (1e3, "k", 1e4)):
        if abs(value) >= start:
            return f"{value / size:.6g}{unit}"
    return f"{value:.6g}"


def _setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
