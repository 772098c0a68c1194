"""The recipe `table`: an ensemble of small networks on encoded columns."""

import math
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from treadle.solver import FeedForward
from treadle_tasks.data import Array, Json, Prepared, columns
from treadle_tasks.errors import DataError
from treadle_tasks.recipes.ensemble import Encoder, EnsembleRecipe

_SOFT_LIMIT = 6.0
_FEATURES_AT_ONCE = 1 << 22  # a wide table has tens of thousands in each row


class TableEncoder(Encoder):
    """Takes float64 cells of shape (N, columns).

    A number or date gives a scaled value with softened outliers, and its progress through each
    quantile bin, which lets a small network fit steps and bends as trees do. A date also gives
    its place in the day, week and year. A category gives one flag for each learnt value, so an
    unseen one raises none. A column that had gaps in training flags them.
    """

    ordered: Tensor
    centres: Tensor
    scales: Tensor
    binned: Tensor
    bin_starts: Tensor
    bin_widths: Tensor
    cyclic: Tensor
    frequencies: Tensor
    flagged: Tensor
    codes: Tensor
    gapped: Tensor

    def __init__(self, described: list[Json]) -> None:
        super().__init__()
        places = [at for at, column in enumerate(described) if column["kind"] != "category"]
        ordered = [described[at] for at in places]
        bins = [
            (at, low, high - low)
            for at, column in enumerate(ordered)
            for low, high in pairwise(column["edges"])
            if len(column["edges"]) > 2
        ]
        cycles = [(at, cycle) for at, c in enumerate(ordered) for cycle in c.get("cycles", ())]
        flags = [
            (at, code)
            for at, c in enumerate(described)
            for code in c.get("categories", {}).values()
        ]
        gapped = [at for at, column in enumerate(described) if column["has_missing"]]
        self.constant("ordered", places, torch.int64)
        self.constant("centres", [column["centre"] for column in ordered])
        self.constant("scales", [column["scale"] for column in ordered])
        self.constant("binned", [at for at, _, _ in bins], torch.int64)
        self.constant("bin_starts", [low for _, low, _ in bins])
        self.constant("bin_widths", [width for _, _, width in bins])
        self.constant("cyclic", [at for at, _ in cycles], torch.int64)
        self.constant("frequencies", [math.tau / cycle for _, cycle in cycles])
        self.constant("flagged", [at for at, _ in flags], torch.int64)
        self.constant("codes", [code for _, code in flags])
        self.constant("gapped", gapped, torch.int64)
        self.width = len(ordered) + len(bins) + 2 * len(cycles) + len(flags) + len(gapped)
        if not self.width:
            raise DataError(
                "No column can be learnt from: all are categories whose values occur once."
            )

    def forward(self, cells: Tensor) -> Tensor:
        values = cells.index_select(1, self.ordered)
        values = torch.where(values.isnan(), self.centres, values)
        scaled = (values - self.centres) / (self.scales * _SOFT_LIMIT)
        progress = (values.index_select(1, self.binned) - self.bin_starts) / self.bin_widths
        angles = values.index_select(1, self.cyclic) * self.frequencies
        features = (
            scaled.tanh() * _SOFT_LIMIT,
            progress.clamp(0, 1) - 0.5,
            angles.sin(),
            angles.cos(),
            cells.index_select(1, self.flagged) == self.codes,
            cells.index_select(1, self.gapped).isnan(),
        )
        return torch.cat([feature.float() for feature in features], 1)


class TableRecipe(EnsembleRecipe):
    """Predicts one column of a table from the others."""

    batch_size_range = (32, 1024)
    epoch_range = (3, 60)
    wanted_steps = 3000

    def new_encoder(self) -> Encoder:
        return TableEncoder(self.card.preprocessing["columns"])

    def default_batch_size(self) -> int:
        # Past a few hundred rows, a larger batch pays only when there are very many of them.
        return min(
            super().default_batch_size(), 256 if self.card.sizes["train"] < 500_000 else 1024
        )

    def member(self, outputs: int) -> nn.Module:
        width, depth = self.size("width", 128), self.size("depth", 2)
        return FeedForward(self.encoder.width, outputs, width, depth, func=nn.ReLU)

    def inputs(self, prepared: Prepared, rows: Array) -> tuple[Tensor, ...]:
        if prepared.folder not in self._positions:
            self._positions[prepared.folder] = self._find_columns(prepared)
        cells = prepared["inputs"].take(rows, 0).take(self._positions[prepared.folder], 1)
        return (torch.from_numpy(cells),)

    def example_inputs(self) -> tuple[Tensor, ...]:
        return (torch.zeros(2, len(self.card.preprocessing["columns"]), dtype=torch.float64),)

    def evaluation_batch_size(self, prepared: Prepared) -> int:
        return max(32, min(2048, _FEATURES_AT_ONCE // self.encoder.width))

    @cached_property
    def _positions(self) -> dict[Path, list[int]]:
        return {}

    def _find_columns(self, prepared: Prepared) -> list[int]:
        learnt = self.card.preprocessing["columns"]
        found = columns.positions(prepared, [column["name"] for column in learnt], "The model")
        for column, position in zip(learnt, found, strict=True):
            if (kind := prepared.manifest["columns"][position]["kind"]) != column["kind"]:
                raise DataError(
                    f"The model learnt {column['name']!r} as a {column['kind']}, and in this data "
                    f"it is a {kind}. Set its kind in data.columns."
                )
        return found
