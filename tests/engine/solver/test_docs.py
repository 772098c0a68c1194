import matplotlib

from tests.support.manual import blocks


def test_the_worked_example_is_surer_near_its_data(tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(blocks("docs/ensembles.md", "python")[0][1], names)
    names["plt"].close()
    distance, spread = names["grid"].abs(), names["spread"]
    on_data = (distance > 1) & (distance < 3)
    assert (names["mean"] - (2 * names["grid"]).sin())[on_data].abs().mean() < 0.06
    assert spread[~on_data].mean() > 1.5 * spread[on_data].mean()
    assert (tmp_path / "ensembles.png").stat().st_size > 10_000
