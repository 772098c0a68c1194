"""A night's decision as people read it: in Prefect's UI, and at the top of the HTML report."""

from dataclasses import dataclass
from html import escape
from typing import Any

from treadle_flows import artifacts
from treadle_flows.promotion.registry import Decision, Version
from treadle_tasks.reports.measures import beside_constants

_HEADER = ("against", "on", "samples", "metric", "candidate", "rival", "gain", "95% interval")


@dataclass(frozen=True)
class NightReport:
    """A judged version, with what had drifted in its data."""

    version: Version
    decision: Decision
    drift: list[str]

    @property
    def outcome(self) -> str:
        """The name of the run's state."""
        return "Promoted" if self.decision.promoted else "Refused"

    @property
    def summary(self) -> str:
        """The decision in a few sentences."""
        number = self.version.version
        anyway = "" if self.decision.promoted else f" To use it anyway: treadle promote {number}"
        return f"{self.outcome} version {number}. {self.decision.reason}{anyway}"

    def markdown(self, report_location: str) -> str:
        """The artifact."""
        parts = [f"# {self.outcome}", artifacts.text(self.summary)]
        if rows := self._rows():
            parts += ["## Comparison", artifacts.table(_HEADER, rows)]
        figures = [
            (name, value, "" if constant is None else constant)
            for name, value, constant in beside_constants(self.version.metrics)
        ]
        parts += ["## Test split", artifacts.table(("metric", "value", "a constant"), figures)]
        parts += ["## Drift", "\n".join(f"- {artifacts.text(line)}" for line in self._drift())]
        fetch = f"treadle models --report {self.version.version}"
        parts += ["## Report", f"{artifacts.text(report_location)}, or `{fetch}`"]
        return "\n\n".join(parts)

    def add_to(self, page: str) -> str:
        """The HTML report with the decision as its first section."""
        rows = "".join(
            "<tr>" + "".join(f"<{tag}>{escape(artifacts.shown(c))}</{tag}>" for c in row) + "</tr>"
            for tag, row in [("th", _HEADER), *(("td", row) for row in self._rows())]
        )
        table = f"<table>{rows}</table>" if self._rows() else ""
        drift = "".join(f"<li>{escape(line)}</li>" for line in self._drift())
        section = (
            f"<h2>Decision</h2><p>{escape(self.summary)}</p>{table}<h2>Drift</h2><ul>{drift}</ul>"
        )
        before = "<h2" if "<h2" in page else "</body>"
        return page.replace(before, f"{section}\n{before}", 1)

    def _rows(self) -> list[tuple[Any, ...]]:
        return [
            (
                *(one["against"], one["on"], one["samples"] or "", one["metric"]),
                *(one["candidate"], one["champion"], one["gain"]),
                "" if one["low"] is None else f"{one['low']:.4g} to {one['high']:.4g}",
            )
            for one in self.decision.comparisons
        ]

    def _drift(self) -> list[str]:
        is_checked = self.decision.champion is not None and self.version.data is not None
        return self.drift or ["None found." if is_checked else "There was nothing to compare with."]
