"""A column across all of a table's files: its kind, and its cells as numbers."""

from collections import Counter
from functools import cached_property

import numpy as np
import pyarrow as pa

from treadle_tasks.data import Array, Json
from treadle_tasks.data.columns import category_code, category_key
from treadle_tasks.errors import DataError
from treadle_tasks.readers.table import dates
from treadle_tasks.readers.table.cells import Distinct, is_text, without_markers
from treadle_tasks.readers.table.numbers import Numbers, are_numbers
from treadle_tasks.readers.table.sheets import Cells, Sheet

_NAMED_CATEGORIES = 1000
_CELLS_TO_INFER_FROM = 20_000


class Column:
    """The cells under one name, from every file in turn."""

    def __init__(self, sheets: list[Sheet], key: str) -> None:
        self._sheets, self.key, self.name = sheets, key, sheets[0].names[key]
        for sheet in sheets:
            stored = sheet.columns[key].type
            is_number = pa.types.is_integer(stored) or pa.types.is_floating(stored)
            if not (is_number or is_text(sheet.columns[key])):
                raise DataError(
                    f"{sheet.path}: the column {self.name!r} holds lists, records or bytes. "
                    "Flatten it, or set its kind to ignore in data.columns."
                )

    @cached_property
    def numbers(self) -> list[Numbers]:
        """Each file's part, to be read as numbers."""
        return [Numbers(sheet, self.key) for sheet in self._sheets]

    def infer_kind(self) -> str:
        """What most cells are. The others are then errors, never a reason to change the kind."""
        if all(part.is_plain for part in self.numbers):
            return "number"
        filled = without_markers(self._text()).drop_null()
        if len(filled) > _CELLS_TO_INFER_FROM:
            places = np.random.default_rng(0).integers(len(filled), size=_CELLS_TO_INFER_FROM)
            filled = filled.take(places)
        distinct = Distinct(filled)
        if are_numbers(distinct):
            return "number"
        return "date" if 2 * dates.count_dates(distinct) >= len(filled) else "category"

    def unit(self, learnt: str | None) -> Json:
        """What the manifest keeps of the numbers' currency or percent sign. There is only one."""
        found = [(part, *unit) for part in self.numbers for unit in part.units()]
        if not found:
            return {}
        counts: Counter[str] = Counter()
        for _, sign, count, _ in found:
            counts[sign] += count
        usual = learnt or counts.most_common(1)[0][0]
        for part, sign, _, first in found:
            if sign != usual:
                others = "the model learnt it" if learnt else "other rows are"
                kind = "unit" if "%" in (sign, usual) else "currency"
                problem = f"but {others} in {usual}. Convert the column to one {kind}."
                raise part.sheet.fault(self.key, first, problem)
        return {"unit": usual}

    def dates(self, order: str, fallback: str | None) -> tuple[Array, Json]:
        """The cells as dates, and what the manifest keeps of the column."""
        cells = without_markers(self._text())
        seconds, settled = dates.read_dates(cells, order, fallback, self.fault)
        return seconds, {"order": settled}

    def categories(self) -> tuple[Array, Json]:
        """The cells as category codes, and the codes of the most frequent names."""
        distinct = Distinct(without_markers(self._text(), none_too=False))
        texts = distinct.texts.to_pylist()
        codes = np.fromiter(map(category_code, map(category_key, texts)), float, len(texts))
        frequent = np.lexsort((codes, -distinct.counts))[:_NAMED_CATEGORIES]
        names = {category_key(texts[at]): float(codes[at]) for at in frequent}
        return distinct.spread(codes), {"categories": names}

    def classes(self, *, literal: bool) -> tuple[Array, list[str]]:
        """Each cell's class or NaN, and the names. Unless `literal`, spellings are merged."""
        cells = self._text()
        distinct = Distinct(cells if literal else without_markers(cells, none_too=False))
        texts: list[str] = distinct.texts.to_pylist()
        keys = texts if literal else [category_key(text) for text in texts]
        spelling: dict[str, str] = {}
        for at in sorted(range(len(texts)), key=lambda at: (-distinct.counts[at], texts[at])):
            if (usual := spelling.setdefault(keys[at], texts[at])) != texts[at]:
                print(f"In {self.name!r}, {texts[at]!r} counts as the class {usual!r}.")
        position = {key: float(at) for at, key in enumerate(sorted(spelling))}
        cells = distinct.spread(np.array([position[key] for key in keys]))
        return cells, [spelling[key] for key in position]

    def fault(self, index: int, problem: str) -> DataError:
        """An error about a cell, counted over all files."""
        for sheet in self._sheets[:-1]:
            if index < len(sheet.rows):
                return sheet.fault(self.key, index, problem)
            index -= len(sheet.rows)
        return self._sheets[-1].fault(self.key, index, problem)

    def release(self) -> None:
        """Free the cells as the files had them, which take twice the room of their numbers."""
        vars(self).pop("numbers", None)
        for sheet in self._sheets:
            sheet.drop(self.key)

    def _text(self) -> Cells:
        parts = [sheet.columns[self.key].cast(pa.large_string()) for sheet in self._sheets]
        return pa.concat_arrays(parts) if len(parts) > 1 else parts[0]
