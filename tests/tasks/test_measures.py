"""Each measure against its definition, and its sampling error against fresh samples."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle_tasks.params.schema import METRICS
from treadle_tasks.reports import measures


def classified(random, rows, shares):
    actual = random.choice(len(shares), rows, p=shares)
    chances = np.exp(1.5 * np.eye(len(shares))[actual] + random.normal(size=(rows, len(shares))))
    return actual, chances / chances.sum(1, keepdims=True)


def auc(is_positive, scores):
    gaps = scores[is_positive][:, None] - scores[~is_positive]
    return (np.sign(gaps).mean() + 1) / 2


def average_precision(is_positive, scores):
    return np.mean([is_positive[scores >= one].mean() for one in scores[is_positive]])


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 999), st.sampled_from([(0.9, 0.1), (0.1, 0.9), (0.5, 0.3, 0, 0.2)]))
def test_ranking_measures_match_their_definitions_with_ties(seed, shares):
    actual, chances = classified(np.random.default_rng(seed), 200, shares)
    chances = chances.round(1)
    found = measures.figures(actual, chances)
    sought = np.unique(actual) if len(shares) > 2 else [np.argmin(shares)]
    for name, definition in (("auc", auc), ("average_precision", average_precision)):
        each = [definition(actual == one, chances[:, one]) for one in sought]
        assert found[name] == pytest.approx(np.mean(each))
    prevalence = np.mean([np.mean(actual == one) for one in sought])
    assert found["constant_average_precision"] == pytest.approx(prevalence)
    assert found["constant_balanced_accuracy"] == pytest.approx(1 / len(np.unique(actual)))


def test_a_split_of_one_class_has_no_ranking_measures():
    found = measures.figures(np.zeros(5, int), np.full((5, 2), 0.5))
    assert "auc" not in found and found["accuracy"] == 1


@pytest.mark.parametrize("name", [*measures.FOR_CLASSES, *measures.FOR_NUMBERS])
def test_the_parts_give_the_spread_of_a_paired_difference(name):
    random, differences, errors = np.random.default_rng(0), [], []
    for _ in range(200):
        if name in measures.FOR_CLASSES:
            actual, one = classified(random, 600, (0.6, 0.3, 0.1))
            other = one * np.exp(0.4 * random.normal(size=one.shape))
            other /= other.sum(1, keepdims=True)
        else:
            actual, noise, more = random.normal(size=(3, 600, 2))
            one, other = actual + 0.3 * noise, actual + 0.3 * noise + 0.1 * more
        ours, theirs = (measures.for_targets(actual)[name](actual, x) for x in (one, other))
        differences.append(ours.value - theirs.value)
        errors.append(np.std(ours.parts - theirs.parts) * 600**0.5)
    assert np.mean(errors) == pytest.approx(np.std(differences), rel=0.2)


def test_params_yaml_knows_every_measure():
    assert {*METRICS["classification"]} == {*measures.FOR_CLASSES, "calibration_error"}
    assert {*METRICS["regression"]} == {*measures.FOR_NUMBERS, "loss"}
