"""How often the gate errs, over seeded histories of nights: `python -m benchmarks.gate [COUNT]`.

A history has a growing test split and a new model each night. Models are made up, not trained, so
that their true quality is known: each sees the truth through noise, of which a part is shared by
all models and a part is its own seed's. The gate's own code compares and decides.
"""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from treadle_flows.promotion.answers import Answer
from treadle_flows.promotion.contest import weigh
from treadle_flows.promotion.gate import judge
from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.registry import Version
from treadle_flows.promotion.samples import Samples
from treadle_tasks.params import Promotion
from treadle_tasks.reports import measures

RULES = Promotion()
CLEARLY = 2 * RULES.max_drop
NIGHTS = 12
POPULATION = 12_000
SIZES = (60, 5000)  # of the first night's test split
CASES = (
    *("classes", "rare class", "numbers", "R² near 1", "outliers"),
    *("groups", "time split", "slow decay"),
)
WORSE, BETTER, EQUAL = "worse promoted", "better refused", "equal refused"


@dataclass(frozen=True)
class Model:
    noise: float
    seed: int
    shyness: float = 0.0
    """How much it is biased against the last class."""


class World:
    """A population of samples, of which each night's test split is a part."""

    def __init__(self, case, random):
        self.case, self.random = case, random
        self.size = int(np.exp(random.uniform(*np.log(SIZES))))
        self.classifies = case in CASES[:2] or (case in CASES[5:] and random.random() < 0.5)
        group_size = 1
        if case == "groups":
            group_size = int(np.clip(random.integers(3, 40), 2, self.size // 12))
        self.groups = np.arange(POPULATION) // group_size
        # Two seeds of one recipe differ by this share of their error.
        self.own_share = 0.9 if case == "R² near 1" else random.uniform(0.15, 0.5)
        (self._make_classes if self.classifies else self._make_numbers)()
        self.shared = self._noise(random)
        self.labels = self.truth.copy()
        if case == "outliers":
            wild = np.append(random.integers(self.size), random.integers(POPULATION, size=12))
            self.labels[wild] *= 10 ** random.uniform(1, 4, (len(wild), 1))

    def _make_classes(self):
        random = self.random
        shares = random.dirichlet(np.full(random.choice([2, 2, 3, 10]), 8))
        self.first_noise = random.uniform(0.2, 0.7)
        if self.case == "rare class":
            rare = np.exp(random.uniform(np.log(0.005), np.log(0.1)))
            self.size = max(self.size, int(10 / rare))
            shares, self.first_noise = np.array([1 - rare, rare]), random.uniform(0.15, 0.4)
        self.truth = random.choice(len(shares), POPULATION, p=shares)
        self.signal, self.prior = np.eye(len(shares))[self.truth], np.log(shares)

    def _make_numbers(self):
        values = self.random.normal(size=(POPULATION, 1))
        if self.random.random() < 0.3:
            values = np.exp(0.7 * values)  # skewed, as prices are
        self.truth = self.signal = 3 + (values - values.mean()) / values.std()
        near_one = 10 ** self.random.uniform(-2.5, -1)
        self.first_noise = near_one if self.case == "R² near 1" else self.random.uniform(0.15, 0.7)

    def _noise(self, random):
        each = random.standard_normal(self.signal.shape, np.float32)
        return each if self.case != "groups" else (each + each[::-1][self.groups]) / 2**0.5

    def own_noise(self, seed):
        return self._noise(np.random.default_rng(seed))

    def predictions(self, model, own):
        error = (1 - self.own_share**2) ** 0.5 * self.shared + self.own_share * own
        seen = self.signal + model.noise * error
        if not self.classifies:
            return seen
        logits = seen / model.noise**2 + self.prior
        logits[:, -1] -= model.shyness
        chances = np.exp(logits - logits.max(1, keepdims=True))
        return chances / chances.sum(1, keepdims=True)

    def quality(self, predictions):
        """On the whole population, with its true labels."""
        name = "balanced_accuracy" if self.case == "rare class" else None
        name = name or ("accuracy" if self.classifies else "r2")
        return measures.for_targets(self.truth)[name](self.truth, predictions).value

    def with_quality(self, model, wanted, knob):
        """The model with one knob turned until it is at most this good."""
        own, low, high = self.own_noise(model.seed), 1e-3, 3.0 if knob == "noise" else 200.0
        for _ in range(13):
            middle = (low * high) ** 0.5
            quality = self.quality(self.predictions(replace(model, **{knob: middle}), own))
            low, high = (middle, high) if quality > wanted else (low, middle)
        return replace(model, **{knob: high})

    def rows(self, night):
        """What was trained on, and the test split. By time, old test samples become training."""
        if self.case == "time split":
            start = night * self.size // NIGHTS
            return np.arange(start), np.arange(start, start + self.size)
        return np.arange(0), np.arange(self.size + night * self.size // 20)


@dataclass
class Entry:
    number: int
    night: int
    model: Model
    predictions: np.ndarray
    quality: float

    def answer(self, world, night):
        def labels(rows):
            return world.labels[rows].astype(str) if world.classifies else world.labels[rows]

        (seen, judged), rows = world.rows(self.night), world.rows(night)[1]
        scores = {"id": rows, "own_id": rows, "group": world.groups[rows], "target": labels(rows)}
        scores["prediction"] = self.predictions[rows]
        if world.classifies:
            scores["classes"] = np.arange(self.predictions.shape[1]).astype(str)
        version = Version.model_construct(version=self.number, metrics={}, data=None)
        return Answer(version, scores, Samples(seen, judged, labels(judged)))


def play(seed):
    """One history. Yields (case, size of the test split, kind of error, whether it was made)."""
    random = np.random.default_rng(seed)
    world = World(CASES[seed % len(CASES)], random)
    metric = Metric("accuracy" if world.classifies else "r2", maximise=True)

    def entry(night, model):
        predictions = world.predictions(model, world.own_noise(model.seed))
        return Entry(night + 1, night, model, predictions, world.quality(predictions))

    champion = latest = entry(0, Model(world.first_noise, int(random.integers(2**31))))
    entries, best, level = {1: champion}, 1, champion
    for night in range(1, NIGHTS + 1):
        model = replace(level.model, seed=int(random.integers(2**31)))
        kind = random.choice([WORSE, BETTER, EQUAL], p=[0.35, 0.15, 0.5])
        if world.case == "slow decay":  # Each is a little worse than the one before.
            model, kind = world.with_quality(model, latest.quality - 0.012, "noise"), None
        elif kind == WORSE:
            knob = "shyness" if world.case == "rare class" and random.random() < 0.5 else "noise"
            fall = CLEARLY * random.choice([1, 1, 1.5, 2, 4])
            model = world.with_quality(model, champion.quality - fall, knob)
        elif kind == BETTER and level.quality < 1 - CLEARLY:
            model = world.with_quality(model, level.quality + CLEARLY, "noise")
        else:
            kind = EQUAL
        latest = entries[night + 1] = entry(night, model)
        if latest.quality <= level.quality - CLEARLY:
            kind = WORSE
        elif kind == WORSE and latest.quality > champion.quality - CLEARLY:
            kind = None  # It cannot fall so far.

        rivals = [
            entries[one].answer(world, night) for one in dict.fromkeys([champion.number, best])
        ]
        decision = judge(RULES, metric, 0.0, weigh(metric, latest.answer(world, night), rivals))
        if kind:
            yield world.case, world.size, kind, decision.promoted == (kind == WORSE)
        if decision.promoted:
            champion, best = latest, decision.best or latest.number
            level = latest if kind == BETTER else level


def rates(histories, first_seed=0):
    """For "all", each case and each range of sizes: (errors, decisions) by the kind of error."""
    errors, totals = defaultdict(Counter), defaultdict(Counter)
    for seed in range(first_seed, first_seed + histories):
        for case, size, kind, has_erred in play(seed):
            sizes = "under 200" if size < 200 else "200 to 999" if size < 1000 else "1,000 or more"
            for row in ("all", case, f"{sizes} test samples"):
                errors[row][kind] += has_erred
                totals[row][kind] += 1
    return {
        row: {kind: (errors[row][kind], count) for kind, count in totals[row].items()}
        for row in ("all", *CASES, *sorted(totals.keys() - {"all", *CASES}, reverse=True))
    }


if __name__ == "__main__":
    print(f"| Histories | {WORSE} | {BETTER} | {EQUAL} |\n|---|--:|--:|--:|")
    for row, found in rates(*map(int, sys.argv[1:] or [2000])).items():
        cells = (found.get(kind) for kind in (WORSE, BETTER, EQUAL))
        shown = (f"{one[0] / one[1]:.1%} of {one[1]:,}" if one else "" for one in cells)
        print(f"| {row} | {' | '.join(shown)} |")
