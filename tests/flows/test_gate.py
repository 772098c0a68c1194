import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import gate as histories
from treadle.errors import ConfigurationError
from treadle_flows import artifacts
from treadle_flows.promotion import data_checks
from treadle_flows.promotion.answers import Answer
from treadle_flows.promotion.comparison import LOGGED
from treadle_flows.promotion.contest import weigh
from treadle_flows.promotion.gate import judge
from treadle_flows.promotion.metric import Metric
from treadle_flows.promotion.night_report import NightReport
from treadle_flows.promotion.pairing import OLD_PART, TONIGHT
from treadle_flows.promotion.registry import Decision, Version
from treadle_flows.promotion.samples import Samples
from treadle_tasks.params import Promotion

NOTHING = np.array([], np.uint64)


def answer(number, predictions, targets, *, ids=None, groups=None, old=0, seen=NOTHING, **options):
    """`old` counts the rows that it was judged on, and `labels` are theirs at the time."""
    ids = np.arange(len(targets), dtype=np.uint64) if ids is None else ids
    scores = {"id": ids, "own_id": ids, "group": ids if groups is None else groups}
    labels = options.get("labels", targets)
    if targets.dtype.kind == "U":
        scores["classes"] = options.get("classes", np.unique([*targets, *predictions]))
        scores |= {
            "target": targets,
            "prediction": 1.0 * (predictions[:, None] == scores["classes"]),
        }
    else:
        scores |= {"target": targets[:, None], "prediction": predictions[:, None]}
        labels = labels[:, None]
    metrics = {"accuracy" if "classes" in scores else "r2": 0.9}
    version = Version.model_construct(version=number, metrics=metrics, data=None)
    return Answer(version, scores, Samples(seen, ids[:old], labels[:old]))


def verdict(ours, *rivals, **rules):
    figures = ours.version.metrics | ({rules["metric"]: 0.9} if "metric" in rules else {})
    metric = Metric.choose(Promotion(**rules), figures)
    return judge(
        Promotion(**rules), metric, metric.value(figures), weigh(metric, ours, list(rivals))
    )


def decide(candidate, champion, targets, rules=None, **history):
    shared = {key: history[key] for key in ("ids", "groups") if key in history}
    ours, theirs = answer(2, candidate, targets, **shared), answer(1, champion, targets, **history)
    return verdict(ours, theirs, **rules or {})


def labels(size, wrong=()):
    is_yes = np.arange(size) % 2 == 0
    is_yes[list(wrong)] ^= True
    return np.where(is_yes, "yes", "no")


def logged(number, size=100, **metrics):
    data = {"sizes": {"test": size}}
    return Answer(Version.model_construct(version=number, metrics=metrics, data=data))


@pytest.mark.parametrize(
    ("size", "mistakes", "words"),
    [
        (100, 3, None),  # Could be chance.
        (40, 2, "may be much worse"),
        (100, 6, "promotion.max_drop"),
        (10_000, 100, None),  # Certain, but within the tolerance.
        (10_000, 300, "promotion.tolerance"),
    ],
)
def test_a_candidate_is_refused_when_it_is_surely_or_much_worse(size, mistakes, words):
    decision = decide(labels(size, range(mistakes)), labels(size), labels(size))
    assert decision.promoted == (words is None)
    assert words is None or words in decision.reason


def test_the_interval_is_paired_and_by_group():
    right, candidate = labels(10_000), labels(10_000, range(300))
    rows = decide(candidate, right, right).comparisons[0]
    reach = 1.96 * np.sqrt(0.03 * 0.97 / 10_000)
    assert (rows["low"], rows["high"]) == pytest.approx((-0.03 - reach, -0.03 + reach), abs=1e-5)
    same = decide(candidate, candidate, right).comparisons[0]
    assert same["low"] == same["high"] == 0
    # All the mistakes lie in one group, which is weak evidence.
    assert decide(candidate, right, right, groups=np.arange(10_000) // 300).promoted


def test_samples_that_the_champion_trained_on_do_not_count():
    right = labels(100)
    decision = decide(labels(100, range(40)), right, right, seen=np.arange(40, dtype=np.uint64))
    assert (decision.comparisons[0]["samples"], decision.comparisons[0]["candidate"]) == (60, 1)


@pytest.mark.parametrize(
    "history", [{"seen": np.arange(71, dtype=np.uint64)}, {"groups": np.arange(100) % 4}]
)
def test_too_few_samples_are_no_evidence(history):
    decision = decide(labels(100), labels(100, range(90)), labels(100), **history)
    assert not decision.promoted and "no evidence" in decision.reason


@pytest.mark.parametrize(("old", "mistakes"), [(11, 1), (11, 5), (35, 2)])
def test_a_small_old_part_does_not_block_a_better_model(old, mistakes):
    candidate = labels(1218, [*range(mistakes), *range(100, 250)])
    assert decide(candidate, labels(1218, range(100, 336)), labels(1218), old=old).promoted


def test_labels_that_were_all_swapped_are_caught_by_the_old_ones():
    true, swapped = labels(100), labels(100, range(100))
    decision = decide(swapped, true, swapped, old=100, labels=np.char.upper(true))
    gains = [(one["on"], one["gain"]) for one in decision.comparisons if one["role"] == "main"]
    assert gains == [(TONIGHT, 1), (OLD_PART, -1)]
    assert not decision.promoted and "drift or bad labels" in decision.reason


def test_old_labels_count_although_each_model_scales_its_targets():
    true = np.random.default_rng(0).normal(size=200)
    champion = answer(1, true, -true, old=200, labels=true)
    decision = verdict(answer(2, 3 - 5 * true, 3 - 5 * true), champion)
    assert not decision.promoted and "drift or bad labels" in decision.reason
    champion = answer(1, true, true, old=150)
    assert verdict(answer(2, 3 + 5 * true, 3 + 5 * true), champion).promoted


def test_changed_labels_are_noticed_where_a_module_gives_only_values():
    def values(number, now, then):
        ids = np.arange(200, dtype=np.uint64)
        scores = {"id": ids, "own_id": ids, "group": ids, "value/accuracy": np.full(200, now)}
        samples = Samples(NOTHING, ids, np.empty((200, 0)), {"value/accuracy": np.full(200, then)})
        return Answer(logged(number, accuracy=then).version, scores, samples)

    assert verdict(values(2, 1.0, 1.0), values(1, 1.0, 1.0)).promoted
    decision = verdict(values(2, 1.0, 1.0), values(1, 0.0, 1.0))
    assert not decision.promoted and "drift or bad labels" in decision.reason


@pytest.mark.parametrize("is_tonights", [True, False])
def test_samples_in_other_units_are_paired_by_position_only_if_both_are_tonights(is_tonights):
    ids = np.arange(100, dtype=np.uint64)
    ours = answer(2, labels(100), labels(100), ids=np.where(ids < 5, ids, ids + 100))
    theirs = answer(1, labels(100, range(20)), labels(100))
    for one in (ours, theirs):
        one.scores["is_tonights"] = np.array(is_tonights)
    first = verdict(ours, theirs).comparisons[0]
    assert (first["on"], first["samples"]) == ((TONIGHT, 100) if is_tonights else (LOGGED, None))


@pytest.mark.parametrize(("classes", "rare"), [(1, 10), (1, 3), (40, 12)])
def test_a_rare_class_that_is_no_longer_found_is_noticed(classes, rare):
    true = np.array([f"class {at % classes}" for at in range(4000)] + ["fraud"] * rare)
    blind = np.where(true == "fraud", "class 0", true)
    decision = decide(blind, true, true)
    assert not decision.promoted and "recall of 'fraud' 0 against 1" in decision.reason
    assert decide(true, blind, true).promoted
    assert decide(blind, true, true, {"metric": "accuracy"}).promoted  # The user's own choice.


@pytest.mark.parametrize("outliers", [1, 20, 200])
def test_outliers_do_not_hide_a_model_that_has_learnt_nothing(outliers):
    random = np.random.default_rng(0)
    true = random.normal(200_000, 80_000, 2000)
    good, untrained = true + random.normal(0, 10_000, 2000), np.full(2000, 200_000.0)
    true[:outliers] *= 100
    assert not decide(untrained, good, true).promoted
    assert decide(good + random.normal(0, 1000, 2000), good, true).promoted
    assert verdict(answer(1, good, true)).promoted or outliers == 200


def test_seeds_of_a_nearly_perfect_model_are_equal():
    true, noise, other = np.random.default_rng(0).normal(size=(3, 5000))
    assert decide(true + 0.02 * noise, true + 0.01 * other, true, old=4000).promoted


def test_small_losses_do_not_add_up_and_a_better_model_sets_a_new_level():
    true = labels(5000)
    best, champion, worse, better = (
        answer(number, labels(5000, range(mistakes)), true, old=5000)
        for number, mistakes in enumerate([200, 240, 280, 100], start=1)
    )
    assert (verdict(champion, best).promoted, verdict(champion, best).best) == (True, 1)
    assert verdict(worse, champion).promoted
    decision = verdict(worse, champion, best)
    assert not decision.promoted and "version 1, the best earlier champion" in decision.reason
    assert verdict(better, champion, best).best is None


@settings(derandomize=True, max_examples=15, deadline=None)
@given(
    st.integers(0, 999),
    st.sampled_from([1e-6, 1, 1e6]),
    st.sampled_from(["r2", "rmse", "mae", "median_error"]),
)
def test_regression_figures_match_their_definitions_at_any_scale(seed, scale, name):
    generator = np.random.default_rng(seed)
    targets = generator.normal(size=300) * scale
    worse, better = (targets + generator.normal(size=300) * scale * noise for noise in (0.6, 0.1))
    nodes_of_graphs = np.repeat(generator.permutation(30), 10).astype(np.uint64)
    decision = decide(worse, better, targets, {"metric": name}, ids=nodes_of_graphs, old=100)
    for comparison, rows in zip(decision.comparisons, (300, 100), strict=True):
        errors = (worse - targets)[:rows]
        expected = {
            "r2": 1 - np.mean(errors**2) / targets[:rows].var(),
            "rmse": np.sqrt(np.mean(errors**2)),
            "mae": np.abs(errors).mean(),
            "median_error": np.median(np.abs(errors)),
        }
        assert comparison["candidate"] == pytest.approx(expected[name])
        assert comparison["low"] < comparison["gain"] < comparison["high"] < 0
    assert not decision.promoted
    assert decide(better, worse, targets, {"metric": name}).promoted


def test_a_first_model_must_beat_a_constant_and_reach_the_floor():
    true, noise = np.random.default_rng(0).normal(size=(2, 300))
    for useless in (0.17 * noise, 0.01 * noise + true.mean()):
        assert "no better than a constant" in verdict(answer(1, useless, true)).reason
    rare = np.where(np.arange(300) < 9, "fraud", "fine")
    assert "no better than a constant" in verdict(answer(1, np.full(300, "fine"), rare)).reason
    assert not verdict(answer(1, np.full(300, "fine"), rare), metric="f1").promoted
    assert "no evidence" in verdict(answer(1, true[:11], true[:11])).reason
    good = answer(1, true + 0.3 * noise, true)
    assert verdict(good, floor=0.9).promoted and not verdict(good, floor=0.91).promoted
    assert not verdict(logged(1, loss=0.81), floor=0.8).promoted
    assert not verdict(logged(1, loss=float("nan"))).promoted


def test_a_logged_error_may_rise_by_the_tolerance():
    champion = logged(1, test_loss=2.0)
    assert verdict(logged(2, test_loss=2.01, samples=9), champion).promoted
    assert not verdict(logged(2, test_loss=2.03), champion).promoted
    assert "no evidence" in verdict(logged(2, size=20, test_loss=1.0), champion).reason
    assert not verdict(logged(3, test_loss=2.0), champion, logged(0, test_loss=1.8)).promoted


def test_a_broken_champion_is_replaced_by_any_model_near_its_old_figure():
    broken = Answer(logged(1, accuracy=0.93).version, broken="torch has changed.")
    decision = verdict(answer(2, labels(100), labels(100)), broken)
    assert decision.promoted and "torch has changed" in decision.reason and decision.best is None
    broken.version.metrics["accuracy"] = 0.99
    assert not verdict(answer(2, labels(100), labels(100)), broken).promoted


@pytest.mark.parametrize("count", [48, pytest.param(2000, marks=pytest.mark.soak)])
def test_the_gate_seldom_errs_over_seeded_histories(count):
    limits = {histories.WORSE: 0.01, histories.BETTER: 0.05, histories.EQUAL: 0.1}
    rates = histories.rates(count)
    for kind, (errors, decisions) in rates["all"].items():
        assert errors < limits[kind] * decisions, kind
    errors, decisions = rates["R² near 1"][histories.EQUAL]
    assert errors < 0.1 * decisions


def test_a_metric_that_is_unclear_is_asked_for():
    with pytest.raises(ConfigurationError, match="Did you mean 'accuracy'"):
        Metric.choose(Promotion(metric="acuracy"), {"accuracy": 1})
    with pytest.raises(ConfigurationError, match=r"promotion\.mode"):
        Metric.choose(Promotion(), {"quality": 1})
    assert Metric.choose(Promotion(mode="max"), {"quality": 1}) == Metric("quality", maximise=True)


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


def test_a_users_own_data_is_checked_by_its_counts():
    def problems(**sizes):
        old, new = ({"train": 800, "validation": 100, "test": 100}, sizes)
        both = (summary(sum(one.values()), {}) | {"sizes": one} for one in (old, new))
        return data_checks.problems(*both, max_row_loss=0.2)

    assert problems(train=700, validation=90, test=90) == []
    assert "500 rows are left of 1,000" in problems(train=400, validation=50, test=50)[0]
    assert "100 training rows are left" in problems(train=100, validation=800, test=100)[0]
    assert "the test split is gone" in problems(train=900, validation=100)[0]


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
