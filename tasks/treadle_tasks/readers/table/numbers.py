"""Numbers as people write them: either decimal mark, grouped digits, currency and percent signs."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle_tasks.data import Array
from treadle_tasks.readers.table.cells import Distinct, is_text, matching, without_markers
from treadle_tasks.readers.table.sheets import Cells, Sheet

_LIMIT = 1e100
_OTHER = {".": ",", ",": "."}
_DECORATIONS = (
    (r"\s*\p{Sc}\s*|\s*%$|^'", ""),
    (r"[ \x{a0}\x{202f}\x{2009}'’](\d{3})\b", r"\1"),
    (r"^\((.*)\)$", r"-\1"),
    (r"^([\d.,]+)-$", r"-\1"),
    (r"^[−–]", "-"),
    (r"^\+", ""),
)


def _pattern(mark: str) -> str:
    point, group = f"[{mark}]", f"[{_OTHER[mark]}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})"
    return rf"-?({whole}({point}\d*)?|{point}\d+)([eE][+-]?\d+)?"


class _Survey(NamedTuple):
    distinct: Distinct
    bare: Cells
    fits: dict[str, Array]
    """For each decimal mark, which distinct texts are numbers under it."""


def _survey(distinct: Distinct) -> _Survey:
    bare = distinct.texts
    if not matching(bare, r"-?[\d.,]+").all():
        for pattern, replacement in _DECORATIONS:
            bare = pc.replace_substring_regex(bare, pattern, replacement)
    return _Survey(distinct, bare, {mark: matching(bare, _pattern(mark)) for mark in _OTHER})


def are_numbers(distinct: Distinct) -> bool:
    """Whether most cells are numbers, or all values but a few words such as `unknown`."""
    fits = _survey(distinct).fits
    is_number = fits["."] | fits[","]
    most_cells = 2 * distinct.counts[is_number].sum() >= distinct.counts.sum()
    return bool(most_cells or is_number.mean() > 0.9)


class Numbers:
    """One file's cells of a column that may hold numbers."""

    def __init__(self, sheet: Sheet, key: str) -> None:
        self.sheet, self.key = sheet, key
        self._cells = without_markers(sheet.columns[key])
        try:
            self._cells[:100].cast(pa.float64(), safe=False)  # a cast that fails is slow
            self._plain = self._cells.cast(pa.float64(), safe=False)
        except pa.ArrowInvalid:
            self._plain = None

    @property
    def is_plain(self) -> bool:
        """Whether every cell is a number as programs write them."""
        return self._plain is not None

    def marks(self) -> set[str]:
        """The decimal marks that some cell proves, as 1,5 does and 1,500 does not."""
        if not self._has_punctuation:
            return set()
        fits = self._surveyed.fits
        return {mark for mark, other in _OTHER.items() if (fits[mark] & ~fits[other]).any()}

    def units(self) -> Iterator[tuple[str, int, int]]:
        """Each currency or percent sign, with the number of cells that have it and the first."""
        if self.is_plain:
            return
        distinct = self._surveyed.distinct
        signs = pc.struct_field(pc.extract_regex(distinct.texts, r"(?P<sign>\p{Sc}|%)"), "sign")
        signs = pc.utf8_normalize(signs, "NFKC")  # full-width forms
        for sign in signs.drop_null().unique():
            has_it = pc.equal(signs, sign).fill_null(False).to_numpy(zero_copy_only=False)
            yield sign.as_py(), int(distinct.counts[has_it].sum()), distinct.first(has_it)

    def values(self, context: set[str], *, doubt_dots: bool) -> Array:
        """The numbers. `context` has the marks proved elsewhere, for a column that proves none."""
        if self.is_plain and not (doubt_dots and self._has_punctuation):
            values: Array = self._plain.to_numpy(zero_copy_only=False)
        else:
            values = self._parse(self._mark(context))
        if len(huge := np.flatnonzero(np.abs(values) > _LIMIT)):
            problem = f"which is infinite or past {_LIMIT:g}. Correct or empty it."
            raise self.sheet.fault(self.key, huge[0], problem)
        return values

    @cached_property
    def _has_punctuation(self) -> bool:
        cells = self._cells
        return is_text(cells) and any(pc.any(pc.match_substring(cells, m)).as_py() for m in _OTHER)

    @cached_property
    def _surveyed(self) -> _Survey:
        return _survey(Distinct(self._cells))

    def _mark(self, context: set[str]) -> str:
        distinct, bare, fits = self._surveyed
        if (is_other := ~(fits["."] | fits[","])).any():
            raise self.sheet.fault(
                self.key,
                distinct.first(is_other),
                "but the rest are numbers. Correct or empty the cell, or set the column's kind "
                "to category in data.columns.",
            )
        if len(own := self.marks()) == 2:
            rarer = min(_OTHER, key=lambda mark: distinct.counts[fits[mark]].sum())
            problem = f"but other rows have {_OTHER[rarer]!r} as the decimal mark. Use one mark."
            raise self.sheet.fault(self.key, distinct.first(~fits[_OTHER[rarer]]), problem)
        if len(own or context) == 1:
            return next(iter(own or context))
        if (is_ambiguous := matching(bare, r".*[.,].*")).any():
            raise self.sheet.fault(
                self.key,
                distinct.first(is_ambiguous),
                'which may be a fraction or thousands. Set data.decimal to "." or ",".',
            )
        return "."

    def _parse(self, mark: str) -> Array:
        distinct, bare, _ = self._surveyed
        plain = pc.replace_substring(pc.replace_substring(bare, _OTHER[mark], ""), mark, ".")
        # An exponent, unlike a division, gives 12.3% the very bits of 0.123.
        in_percent = pc.and_(
            pc.ends_with(distinct.texts, "%"), pc.invert(pc.match_substring_regex(plain, "[eE]"))
        )
        if pc.any(in_percent).as_py():
            plain = pc.if_else(
                in_percent, pc.replace_substring_regex(plain, "^(.+)$", r"\1e-2"), plain
            )
        return distinct.spread(plain.cast(pa.float64()).to_numpy())


def read_numbers(files: list[list[Numbers]], decimal: str) -> list[list[Array]]:
    """The values of each file's number columns.

    Where a column does not show its decimal mark, `decimal` tells, or else the file's other
    columns, or else the other files.
    """

    def proved(columns: list[Numbers]) -> set[str]:
        return set().union(*(column.marks() for column in columns))

    every = [column for columns in files for column in columns]
    has_commas = decimal == "," or "," in proved([c for c in every if not c.is_plain])
    anywhere: set[str] | None = None
    values = []
    for columns in files:
        separator = columns[0].sheet.separator if columns else None
        # Next to decimal commas, or between semicolons, 1.234 may be a thousand and more.
        doubt_dots = separator == ";" or has_commas
        context = set() if decimal == "auto" else {decimal}
        if not context and (doubt_dots or not all(column.is_plain for column in columns)):
            if not (context := proved(columns)):
                context = anywhere = proved(every) if anywhere is None else anywhere
        values.append([column.values(context, doubt_dots=doubt_dots) for column in columns])
    return values
