"""Predictions held against their targets."""

from abc import ABC, abstractmethod
from itertools import pairwise

import numpy as np

from treadle.errors import NonFiniteError
from treadle_tasks.data import Array, Json, Prepared
from treadle_tasks.recipes import Card
from treadle_tasks.reports import measures
from treadle_tasks.scoring import Predictions

_BINS = 10


class Assessment(ABC):
    """How a model did on one split."""

    metrics: dict[str, float]

    def __init__(self, card: Card, actual: Array, predictions: Predictions) -> None:
        self.card, self.actual, self.predictions = card, actual, predictions

    @abstractmethod
    def pairs(self) -> list[Json]:
        """Each sample's actual and predicted class, which DVC counts into a confusion matrix."""

    @abstractmethod
    def calibration(self) -> list[Json]:
        """For bins of similar predictions, their mean and what came true on average."""

    @abstractmethod
    def worst(self, count: int) -> Array:
        """The rows with the gravest mistakes, gravest first."""


class Classification(Assessment):
    """For probabilities by class."""

    def __init__(self, card: Card, actual: Array, predictions: Predictions) -> None:
        super().__init__(card, actual, predictions)
        probabilities = predictions.values
        self.predicted = probabilities.argmax(1)
        self.confidence = probabilities.max(1).astype(np.float64)
        self.is_right = self.predicted == actual
        self.losses = measures.log_losses(actual, probabilities)
        gaps = [abs(b["predicted"] - b["actual"]) * b["samples"] for b in self.calibration()]
        self.metrics = measures.figures(actual, probabilities)
        self.metrics["calibration_error"] = sum(gaps) / len(actual)

    def per_class(self) -> list[Json]:
        """Precision, recall and F1; None where a class never occurs, or is never predicted."""
        counted = (self.actual, self.predicted, self.actual[self.is_right])
        counts = [np.bincount(part, minlength=len(self.card.classes)).tolist() for part in counted]
        return [
            {
                "name": name,
                "samples": actual,
                "precision": right / predicted if predicted else None,
                "recall": right / actual if actual else None,
                "f1": 2 * right / (actual + predicted) if actual + predicted else None,
            }
            for name, actual, predicted, right in zip(self.card.classes, *counts, strict=True)
        ]

    def confusion(self) -> Array:
        """Counts by actual class (rows) and predicted class (columns)."""
        size = len(self.card.classes)
        cells = np.bincount(self.actual * size + self.predicted, minlength=size * size)
        return cells.reshape(size, size)

    def pairs(self) -> list[Json]:
        return _pairs(self.card.classes, self.actual, self.predicted)

    def calibration(self) -> list[Json]:
        bins = np.minimum(self.confidence * _BINS, _BINS - 1).astype(int)
        return _bin_means(bins, self.confidence, self.is_right)

    def worst(self, count: int) -> Array:
        wrong = np.flatnonzero(~self.is_right)
        return wrong[np.argsort(-self.losses[wrong], kind="stable")[:count]]


class Regression(Assessment):
    """For values by output. Several outputs are pooled, but R² is the mean of theirs."""

    def __init__(self, card: Card, actual: Array, predictions: Predictions) -> None:
        super().__init__(card, actual.astype(np.float64), predictions)
        self.residuals = predictions.values - self.actual
        squared = np.square(self.residuals).mean(0)
        loss = (squared / np.square(card.preprocessing["targets"]["deviation"])).mean()
        self.metrics = {"loss": float(loss)} | measures.figures(self.actual, predictions.values)

    def pairs(self) -> list[Json]:
        """With the tenths of the actual values for classes."""
        edges = np.unique(np.quantile(self.actual, np.linspace(0, 1, _BINS + 1)))
        edges = edges if len(edges) > 1 else edges.repeat(2)
        names = [f"{at}: {low:.4g} to {high:.4g}" for at, (low, high) in enumerate(pairwise(edges))]
        values = (self.actual.ravel(), self.predictions.values.ravel())
        return _pairs(names, *(np.digitize(part, edges[1:-1]) for part in values))

    def calibration(self) -> list[Json]:
        predicted = self.predictions.values.ravel()
        return _bin_means(_tenths(predicted), predicted, self.actual.ravel())

    def error_by_spread(self) -> list[Json]:
        """For bins of similar spread, its mean and the mean absolute error."""
        assert self.predictions.spread is not None
        spread = self.predictions.spread.ravel()
        return _bin_means(_tenths(spread), spread, np.abs(self.residuals).ravel())

    def worst(self, count: int) -> Array:
        return np.argsort(-np.abs(self.residuals).max(1), kind="stable")[:count]


def assess(card: Card, prepared: Prepared, rows: Array, predictions: Predictions) -> Assessment:
    """Assess the predictions for these prepared samples."""
    if len(broken := np.flatnonzero(~np.isfinite(predictions.values).all(1))):
        raise NonFiniteError(
            f"The model's output for {prepared.origin(predictions.sample[broken[0]])} is not "
            "finite. Check that sample, or lower optimizer.lr."
        )
    kind = Classification if card.classes else Regression
    return kind(card, prepared["targets"][prepared.items(rows)], predictions)


def _pairs(names: list[str], actual: Array, predicted: Array) -> list[Json]:
    codes, inverse = np.unique(actual * len(names) + predicted, return_inverse=True)
    distinct = [
        {"actual": names[code // len(names)], "predicted": names[code % len(names)]}
        for code in codes
    ]
    return [distinct[at] for at in inverse.tolist()]


def _tenths(values: Array) -> Array:
    return np.digitize(values, np.quantile(values, np.linspace(0, 1, _BINS + 1)[1:-1]))


def _bin_means(bins: Array, predicted: Array, actual: Array) -> list[Json]:
    sums = (np.bincount(bins, weights).tolist() for weights in (None, predicted, actual))
    return [
        {"predicted": said / count, "actual": found / count, "samples": count}
        for count, said, found in zip(*sums, strict=True)
        if count
    ]
