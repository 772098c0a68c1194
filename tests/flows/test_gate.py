import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.errors import ConfigurationError
from treadle_flows import artifacts
from treadle_flows.promotion import data_checks
from treadle_flows.promotion.comparison import LOGGED, OLD_PART, TONIGHT, Comparison, compare
from treadle_flows.promotion.gate import judge
from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.night_report import NightReport
from treadle_flows.promotion.registry import Decision, Version
from treadle_flows.promotion.samples import Samples
from treadle_tasks.params import Promotion

ACCURACY = Metric("accuracy", maximise=True)
NOTHING = np.array([], np.uint64)


def contest(candidate, champion, targets, *, metric=ACCURACY, ids=None, groups=None, **history):
    """`old` counts the rows that the champion was judged on; `seen`, those it trained on."""
    ids = np.arange(len(targets), dtype=np.uint64) if ids is None else ids
    shared = {"own_id": ids, "group": ids if groups is None else groups, "target": targets}
    old = history.get("old", 0)
    theirs = Samples(history.get("seen", NOTHING), ids[:old], history.get("labels", targets)[:old])
    scores = [shared | {"prediction": one} for one in (candidate, champion)]
    return compare(metric, *scores, Samples(NOTHING, ids, targets), theirs)


def wrong_on(rows, size):
    labels = np.full(size, "yes")
    labels[rows] = "no"
    return labels


def decide(comparisons, metric=ACCURACY, **rules):
    return judge(Promotion(**rules), metric, comparisons[0].candidate, 1, comparisons)


@pytest.mark.parametrize(
    ("size", "mistakes", "rule"),
    [
        (100, 3, None),  # Could be chance.
        (100, 5, None),  # Exactly max_drop.
        (100, 6, "max_drop"),
        (10_000, 100, None),  # Certain, but within the tolerance.
        (10_000, 300, "tolerance"),
    ],
)
def test_a_candidate_is_refused_when_it_is_surely_or_much_worse(size, mistakes, rule):
    right = wrong_on([], size)
    decision = decide(contest(wrong_on(range(mistakes), size), right, right))
    assert decision.promoted == (rule is None)
    assert rule is None or f"promotion.{rule}" in decision.reason


def test_the_bootstrap_is_seeded_paired_and_by_group():
    right, candidate = wrong_on([], 10_000), wrong_on(range(300), 10_000)
    (rows,) = contest(candidate, right, right)
    assert [rows] == contest(candidate, right, right)
    half_width = 1.96 * np.sqrt(0.03 * 0.97 / 10_000)
    assert (rows.low, rows.high) == pytest.approx(
        (-0.03 - half_width, -0.03 + half_width), abs=5e-4
    )
    (same,) = contest(candidate, candidate, right)
    assert same.low == same.high == 0
    # All the mistakes lie in one group, which is weak evidence.
    assert decide(contest(candidate, right, right, groups=np.arange(10_000) // 300)).promoted


def test_pooling_very_many_groups_keeps_the_interval():
    right = wrong_on([], 200_000)
    (rows,) = contest(wrong_on(range(6000), 200_000), right, right)
    assert rows.high - rows.low == pytest.approx(2 * 1.96 * np.sqrt(0.03 * 0.97 / 2e5), rel=0.1)


def test_samples_that_the_champion_trained_on_do_not_count():
    right = wrong_on([], 100)
    seen = np.arange(40, dtype=np.uint64)
    (tonight,) = contest(wrong_on(range(40), 100), right, right, seen=seen)
    assert (tonight.samples, tonight.candidate) == (60, 1)
    assert contest(right, right, right, seen=np.arange(100, dtype=np.uint64)) == []
    assert not judge(Promotion(), ACCURACY, 1.0, 1, []).promoted


def test_labels_that_were_all_swapped_are_caught_by_the_old_ones():
    true, swapped = np.array(["cat", "dog"] * 50), np.array(["dog", "cat"] * 50)
    comparisons = contest(swapped, true, swapped, old=100, labels=np.char.upper(true))
    assert [(one.on, one.gain) for one in comparisons] == [(TONIGHT, 1), (OLD_PART, -1)]
    decision = decide(comparisons)
    assert not decision.promoted and "drift or bad labels" in decision.reason


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.integers(0, 999), st.sampled_from([1e-6, 1, 1e6]), st.sampled_from(["r2", "rmse", "mae"]))
def test_regression_figures_match_their_definitions_at_any_scale(seed, scale, name):
    generator = np.random.default_rng(seed)
    targets = generator.normal(size=300) * scale
    worse, better = (targets + generator.normal(size=300) * scale * noise for noise in (0.6, 0.1))
    metric = Metric(name, maximise=name == "r2")
    nodes_of_graphs = np.repeat(generator.permutation(30), 10).astype(np.uint64)
    both = contest(worse, better, targets, metric=metric, ids=nodes_of_graphs, old=100)
    for comparison, rows in zip(both, (300, 100), strict=True):
        errors = (worse - targets)[:rows]
        expected = {
            "r2": 1 - np.mean(errors**2) / targets[:rows].var(),
            "rmse": np.sqrt(np.mean(errors**2)),
            "mae": np.abs(errors).mean(),
        }
        assert comparison.candidate == pytest.approx(expected[name])
    assert not decide(both, metric).promoted
    assert decide(contest(better, worse, targets, metric=metric), metric).promoted


def test_a_first_model_needs_only_the_floor():
    loss = Metric("loss", maximise=False)
    assert judge(Promotion(floor=0.8), ACCURACY, 0.8, None, []).promoted
    assert not judge(Promotion(floor=0.8), ACCURACY, 0.79, None, []).promoted
    assert not judge(Promotion(floor=0.8), loss, 0.81, None, []).promoted
    assert not judge(Promotion(), ACCURACY, float("nan"), None, []).promoted


def test_a_logged_error_may_rise_by_the_tolerance():
    loss = Metric.choose(Promotion(), {"test_loss": 1, "samples": 9})
    for value, promoted in ((2.01, True), (2.03, False)):
        comparison = Comparison(LOGGED, value, 2.0, loss.gain(value, 2.0, 2.0))
        assert decide([comparison], loss).promoted == promoted


def test_a_metric_that_is_unclear_is_asked_for():
    with pytest.raises(ConfigurationError, match="Did you mean 'accuracy'"):
        Metric.choose(Promotion(metric="acuracy"), {"accuracy": 1})
    with pytest.raises(ConfigurationError, match=r"promotion\.mode"):
        Metric.choose(Promotion(), {"bleu": 1})
    assert Metric.choose(Promotion(mode="max"), {"bleu": 1}) == Metric("bleu", maximise=True)


def summary(rows=1000, classes=None, **columns):
    usual = {"kind": "number", "missing": 0.0, "mean": 0.0, "std": 1.0}
    return {
        "rows": rows,
        "classes": {"cat": rows // 2, "dog": rows // 2} if classes is None else classes,
        "columns": {name: usual | changes for name, changes in columns.items()},
    }


@pytest.mark.parametrize(
    ("tonight", "cause"),
    [
        (summary(rows=800, age={}), None),
        (summary(AGE={}, extra={}, classes={"Cat": 1, "dog": 999}), None),
        (summary(other={}), "the column 'age' is gone"),
        (summary(age={"missing": 1}), "the column 'age' is now empty"),
        (summary(age={"kind": "category"}), "was a number and is now a category"),
        (summary(age={}, classes={"cat": 1000}), "the class 'dog' has vanished"),
        (summary(age={}, classes={}), "the target held classes"),
        (summary(rows=799, age={}), "799 rows are left of 1,000"),
    ],
)
def test_broken_data_is_stopped_with_its_cause(tonight, cause):
    problems = data_checks.problems(summary(age={}), tonight, max_row_loss=0.2)
    assert [cause in problem for problem in problems] == ([True] if cause else [])


def test_a_column_may_lose_its_currency_sign_but_not_change_it():
    dollars, euros, bare = (summary(fee=one) for one in ({"unit": "$"}, {"unit": "€"}, {}))
    assert data_checks.problems(dollars, euros, 0.2) == [
        "the column 'fee' was in $ and is now in €"
    ]
    assert data_checks.problems(dollars, bare, 0.2) == data_checks.problems(bare, euros, 0.2) == []


def test_drift_is_what_matters_and_is_not_chance():
    tonight = summary(age={"mean": 0.5}, size={"mean": 0.1}, classes={"cat": 900, "dog": 100})
    assert data_checks.drift(summary(age={}, size={}), tonight) == [
        "age: the mean went from 0 to 0.5",
        "classes: cat went from 50% to 90%",
        "classes: dog went from 50% to 10%",
    ]
    assert data_checks.drift(summary(20, age={}), summary(20, age={"mean": 0.5})) == []


def test_a_column_name_stays_text_in_the_report():
    name = "<b>size</b> | [cm](x)"
    version = Version.model_construct(version=2, metrics={"accuracy": 1.0})
    report = NightReport(version, Decision(promoted=True, reason="", champion=1), [name])
    page = report.add_to("<body><h1>Report</h1><h2>Training</h2></body>")
    assert "&lt;b&gt;size" in page and page.index("Decision") < page.index("Training")
    assert not set("<|[") & set(artifacts.text(name)) and artifacts.text(name) in report.markdown(
        ""
    )
    assert artifacts.text("val_loss") == "val_loss"
