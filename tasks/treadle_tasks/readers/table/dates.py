"""Dates as people write them. Whether 03/04 is in March is never guessed."""

import contextlib
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle_tasks.data import Array
from treadle_tasks.errors import DataError
from treadle_tasks.readers.table.cells import Distinct, matching
from treadle_tasks.readers.table.sheets import Cells

Fault = Callable[[int, str], DataError]

_TIME = r"([ T,].*)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL{0,6}\.?"
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_YEAR_FIRST = rf"\d{{4}}[-/.]\d\d?[-/.]\d\d?{_TIME}|\d{{4}}-(0[1-9]|1[0-2])"
_YEAR_LAST = rf"(\d\d?[-/]\d\d?[-/](\d\d)?\d\d|\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d){_TIME}"
_NAMED = rf"(\pL+,? )?({_DAY}[- ]{_MONTH}|{_MONTH} {_DAY}),?[- ](\d\d)?\d\d{_TIME}|{_MONTH} \d{{4}}"
_COMPACT = r"\d{4}|\d{8}"
_PARTS = r"^(\d+)[-/.](\d+)[-/.](\d+),?"


def count_dates(distinct: Distinct) -> int:
    """How many cells look like dates."""
    return int(
        distinct.counts[matching(distinct.texts, f"{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}")].sum()
    )


def read_dates(
    cells: Cells, order: str, fallback: str | None, fault: Fault
) -> tuple[Array, str | None]:
    """Seconds since 1970 in UTC, and the order of day and month if there was one to settle."""
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):  # ISO throughout, as programs write dates
            cells[:100].cast(kind)  # a cast that fails is slow
            ticks = cells.cast(kind).cast(pa.int64()).fill_null(0).to_numpy()
            is_filled = cells.is_valid().to_numpy(zero_copy_only=False)
            return np.where(is_filled, ticks // 10**6 / 1000, np.nan), None

    import pandas

    distinct = Distinct(cells)
    texts = distinct.texts
    year_last = matching(texts, _YEAR_LAST)
    is_date = year_last | matching(texts, f"{_YEAR_FIRST}|{_NAMED}|{_COMPACT}")
    settled = None
    if year_last.any():
        settled = order if order != "auto" else _order(distinct, year_last, fallback, fault)
        texts = pc.if_else(year_last, _year_first(texts, settled), texts)
    series = texts.to_pandas().where(is_date)
    seconds = np.full(len(series), np.nan)
    for form in ("ISO8601", "mixed"):  # the second is far slower, so it gets only what is left
        left = np.isnan(seconds) & is_date
        moments = pandas.to_datetime(series[left], format=form, utc=True, errors="coerce")
        epoch = pandas.Timestamp("1970-01-01", tz="UTC")
        seconds[left] = (moments.dt.as_unit("ms") - epoch.as_unit("ms")).dt.total_seconds()
        # The lenient parser would read 2024-25-03 as March.
        is_date &= ~matching(texts, r"\d{4}[-/.](1[3-9]|[2-9]\d)[-/.].*")
    if np.isnan(seconds).any():
        raise fault(
            distinct.first(np.isnan(seconds)),
            "which is not a date. Correct or empty the cell, or set the column's kind to "
            "category in data.columns.",
        )
    return distinct.spread(seconds), settled


def _order(distinct: Distinct, year_last: Array, fallback: str | None, fault: Fault) -> str:
    past_twelve = r"(1[3-9]|[23]\d)"
    proofs = {
        "day_first": year_last & matching(distinct.texts, rf"{past_twelve}\D.*"),
        "month_first": year_last & matching(distinct.texts, rf"\d+\D{past_twelve}\D.*"),
    }
    proved = [order for order, proof in proofs.items() if proof.any()]
    if len(proved) == 2:
        rarer = min(proofs.values(), key=lambda proof: distinct.counts[proof].sum())
        raise fault(distinct.first(rarer), "but other rows have day and month the other way round.")
    if proved:
        return proved[0]
    if fallback:
        return fallback
    if matching(distinct.texts, r"\d+\..*")[year_last].all():
        return "day_first"  # hardly anybody writes the month first with dots
    raise fault(
        distinct.first(year_last),
        "which may have the day or the month first. Set data.date_order to day_first or "
        "month_first.",
    )


def _year_first(texts: Cells, order: str) -> Cells:
    rewrites = (
        (_PARTS, r"\3-\2-\1" if order == "day_first" else r"\3-\1-\2"),
        (r"^(69|[7-9]\d)-", r"19\1-"),  # two-digit years, as POSIX reads them
        (r"^(\d\d)-", r"20\1-"),
    )
    for pattern, replacement in rewrites:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts
