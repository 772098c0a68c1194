import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.data import Pass, Shard
from treadle_tasks import splitting
from treadle_tasks.errors import DataError
from treadle_tasks.params import Data, Split
from treadle_tasks.readers import table
from treadle_tasks.recipes.batches import Batches
from treadle_tasks.splitting import stable_split

NAMES = ("train", "validation", "test")


def sales(count):
    at = np.arange(count)
    day = np.datetime64("2024-01-01") + at // 5
    return pd.DataFrame(
        {"x": at / 8, "shop": [f"s{i % 60}" for i in at], "day": day, "y": at + 0.5}
    )


@pytest.fixture
def split(tmp_path):
    numbers = itertools.count()

    def split(frame, test_frame=None, **options):
        """The rows of each split, and the summary."""
        folder = tmp_path / str(next(numbers))
        (folder / "in").mkdir(parents=True)
        frame.to_csv(folder / "in/sales_train.csv", index=False)
        if test_frame is not None:
            test_frame.to_csv(folder / "in/sales_test.csv", index=False)
        prepared = table.prepare(folder / "in", Data(target="y"), folder / "prepared")
        splits = splitting.write(prepared, Split(**options), folder / "splits")
        whole = pd.concat([test_frame, frame])
        return *(whole.iloc[splits[name]] for name in NAMES), splits.summary

    return split


def test_splits_are_complete_and_the_same_in_every_release(split):
    *parts, _ = split(sales(1000))
    assert sorted(pd.concat(parts).x) == sales(1000).x.tolist()
    assert [len(part) for part in parts] == [783, 111, 106]
    assert parts[2].index[:5].tolist() == [6, 8, 11, 15, 38]


def test_new_reordered_or_relabelled_data_moves_no_old_sample(split):
    *old, _ = split(sales(500))
    later = sales(900).sample(frac=1, random_state=0).assign(y=lambda frame: -frame.y)
    later["note"] = np.where(later.index >= 500, "new", "")
    *new, _ = split(later[later.columns[::-1]].rename(columns=str.upper))
    for before, after in zip(old, new, strict=True):
        assert set(before.index) == {at for at in after.index if at < 500}


def test_duplicates_stay_together_whatever_their_labels(split):
    *parts, _ = split(pd.concat([sales(300), sales(300).assign(y=0.5)]))
    assert all((part.index.value_counts() == 2).all() for part in parts)


def test_groups_stay_together_and_are_no_input(split):
    *parts, summary = split(sales(600), group="Shop")
    assert sum(part.shop.nunique() for part in parts) == 60
    assert set(split(sales(900), group="shop")[2].shop) == set(parts[2].shop)
    assert [column["name"] for column in summary["preprocessing"]["columns"]] == ["day", "x"]


@pytest.mark.parametrize("own_test", [None, sales(40).assign(shop="own")])
def test_equal_inputs_in_different_groups_never_cross_splits(split, own_test):
    first = sales(600)
    copies = first.assign(shop=[f"t{at % 45}" for at in range(600)], y=0.5)
    *old, _ = split(first, own_test, group="shop")
    *new, summary = split(pd.concat([first, copies]), own_test, group="shop")
    for column in ("x", "shop"):
        assert sum(part[column].nunique() for part in new) == pd.concat(new)[column].nunique()
    assert set(old[2].x) <= set(new[2].x)
    assert set(pd.concat(new).x) == set(first.x)
    assert summary["left_out"] == summary["rows"] - sum(map(len, new)) > 0


def test_a_stable_split_follows_the_keys_alone():
    def parts(keys, **options):
        return [{str(key) for key in part} for part in stable_split(keys, keys, **options)]

    points = torch.randn(900, 2, generator=torch.Generator().manual_seed(0))
    for keys in (list(points), [f"{at}.jpg" for at in range(900)], list(range(900))):
        old, new = parts(keys[:500]), parts(keys[::-1] + keys[:50])
        assert all(before <= after for before, after in zip(old, new, strict=True))
        assert list(map(len, new)) == pytest.approx([720, 90, 90], abs=30)
        assert sum(map(len, new)) == 900
        assert parts(keys, seed=1) != new
    for keys, message in (([1], "1 keys for 2 samples"), ([{}, {}], "numbers or a text")):
        with pytest.raises(DataError, match=message):
            stable_split([1, 2], keys)


def test_the_cut_in_time_moves_forward_and_parts_no_day(split):
    for count, sizes in ((500, [400, 50, 50]), (1003, [800, 100, 103])):
        train, validation, test, _ = split(sales(count).sample(frac=1, random_state=0), time="day")
        assert train.day.max() < validation.day.min() <= validation.day.max() < test.day.min()
        assert [len(train), len(validation), len(test)] == sizes


def test_a_sources_test_set_is_kept_whole_and_never_trained_on(split):
    train, validation, test, summary = split(sales(300), sales(350)[290:])
    assert test.index.tolist() == list(range(290, 350))
    assert sorted([*train.index, *validation.index]) == list(range(290))
    assert summary["left_out"] == 10


def test_statistics_come_from_the_training_split_alone(split):
    frame = sales(500)
    frame.loc[400:, ["x", "y", "shop"]] = (1e9, -1e9, "late")
    train, *_, summary = split(frame, time="day")
    _, shop, x = summary["preprocessing"]["columns"]
    assert (x["centre"], x["edges"][-1]) == (train.x.median(), train.x.max())
    assert "late" not in shop["categories"]
    targets = summary["preprocessing"]["targets"]
    assert targets["mean"] + targets["deviation"] == pytest.approx([200, train.y.std(ddof=0)])


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (sales(2), {}, "split is empty"),
        (sales(300).assign(shop="one"), {"group": "shop"}, "too few groups"),
        (sales(300).assign(x=1, day=2), {"group": "shop"}, "tell the samples apart"),
        (sales(300), {"group": "shops"}, "Did you mean 'shop'"),
        (sales(300), {"time": "shop"}, "needs dates or numbers"),
        (sales(300).replace("s7", ""), {"group": "shop"}, "row 9: 'shop' is empty"),
    ],
)
def test_an_impossible_split_says_why(split, frame, options, message):
    with pytest.raises(DataError, match=message):
        split(frame, **options)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(total=st.integers(1, 80), size=st.integers(4, 20), ranks=st.integers(1, 4))
def test_ranks_share_each_global_batch_and_cover_every_sample_once(total, size, ranks):
    batches = Batches(list, np.arange(total), size, shuffle=True)
    shards = [Shard(rank, ranks) for rank in range(ranks)]
    passes = [list(batches.open(Pass(order_seed=1, shard=shard))) for shard in shards]
    assert [len(found) for found in passes] == [batches.count(shard) for shard in shards]
    steps = [set().union(*step) for step in itertools.zip_longest(*passes, fillvalue=())]
    assert sorted(itertools.chain(*itertools.chain(*passes))) == list(range(total))
    alone = list(batches.open(Pass(order_seed=1)))
    assert steps[:-1] == [set(batch) for batch in alone[: len(steps) - 1]]
    assert list(batches.open(Pass(order_seed=1, start=1))) == alone[1:]
