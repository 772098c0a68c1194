import pytest
import torch
from torch import nn

from tests.engine.models import (
    Crash,
    Line,
    Regressor,
    Scored,
    assert_same_weights,
    names_in,
    on,
    pairs,
    trainer,
    values,
)
from treadle.errors import ConfigurationError


class Collecting(Line):
    def test_step(self, batch, batch_idx, *loader_index):
        self.seen.append(loader_index)
        self.log("score", batch.mean())
        return batch.item() or None

    def test_step_end(self, output):
        return output and output * 10

    def test_epoch_end(self, outputs):
        self.outputs = outputs
        self.log("overall", 7)


@pytest.mark.parametrize("container", [list, tuple])
def test_several_loaders(container):
    model, offered = Collecting(), []
    watch = on(on_test_batch_end=lambda t, m, out, batch, index, place: offered.append(place))
    results = trainer(callbacks=[watch]).test(model, container([values([1, 0]), values([3])]))
    assert results == [
        {"score/dataloader_idx_0": 0.5, "overall": 7},
        {"score/dataloader_idx_1": 3, "overall": 7},
    ]
    assert (model.seen, offered) == ([(0,), (0,), (1,)], [0, 0, 1])
    assert model.outputs == [[10], [30]]


@pytest.mark.parametrize("data", [values([1, 3]), [values([1, 3])], list(values([1, 3]))])
def test_one_loader(data):
    model, offered = Collecting(), []
    model.on_test_batch_start = lambda batch, index, place: offered.append(place)
    assert trainer().test(model, data) == [{"score": 2, "overall": 7}]
    assert (model.seen, offered, model.outputs) == ([(), ()], [0, 0], [10, 30])


def test_a_list_of_pairs_is_one_loader_and_a_list_of_such_lists_is_several():
    ready = list(pairs(8))
    assert len(trainer().validate(Regressor(), ready)) == 1
    model = Regressor()
    model.validation_step = lambda batch: model.log("loss", model.loss(batch))
    assert len(trainer().validate(model, [ready, ready, ready])) == 3


def test_overriding_the_switch_of_mode_replaces_it():
    model, modes = Scored(), []
    model.on_validation_model_eval = lambda: None
    model.on_validation_model_train = lambda: modes.append("back")
    model.on_validation_start = lambda: modes.append(model.training)
    trainer().validate(model, values([1]))
    assert modes == [True, "back"]


@pytest.mark.parametrize(("steps", "expected"), [(2, [2, 1]), (9, [3, 1]), (-1, [3, 1])])
def test_the_sanity_check_leaves_nothing(tmp_path, steps, expected):
    ran = [0, 0]

    def count(t, m, batch, index, place):
        ran[place] += t.sanity_checking

    def check(t):
        assert t.callback_metrics == t.logged_metrics == {}
        assert [path for path in tmp_path.rglob("*") if path.is_file()] == []

    callback = on(on_validation_batch_start=count, on_train_start=check)
    fitted = trainer(num_sanity_val_steps=steps, callbacks=[callback])
    fitted.fit(Scored(), values([1]), [values([1, 2, 3]), values([4])])
    assert ran == fitted.num_sanity_val_batches == expected


def test_with_no_batches_evaluation_is_skipped():
    fitted = trainer(callbacks=[on(on_validation_start=pytest.fail)], num_sanity_val_steps=2)
    assert fitted.validate(Scored(), values([])) == []
    fitted.fit(Scored(), values([1]), values([]))
    assert names_in(fitted.checkpoint_callback.dirpath) == ["epoch=0-step=1.ckpt"]


def test_an_iterator_loses_no_batch_to_the_sanity_check_and_cannot_be_used_twice():
    fitted = trainer(num_sanity_val_steps=2)
    fitted.fit(Scored(), values([1]), iter(values([1, 2, 6])))
    assert fitted.callback_metrics == {"score": 3}
    with pytest.raises(ConfigurationError, match="used up"):
        trainer(max_epochs=2).fit(Line(), iter(values([1, 2])))


def test_validation_and_test_keep_separate_results():
    model, evaluator = Scored(), trainer()
    assert evaluator.validate(model, values([1])) == [{"score": 1}]
    assert evaluator.test(model, values([2])) == [{"test_score": 2}]
    assert evaluator.validate(model, values([5])) == [{"score": 5}]


@pytest.mark.parametrize("hook", ["on_validation_batch_end", "on_validation_epoch_end"])
def test_a_failed_pass_reports_nothing_and_gives_the_modes_back(tmp_path, hook):
    def crash():
        raise Crash

    model = Regressor()
    model.net[1].eval()
    evaluator = trainer(callbacks=[on(**{hook: crash})])
    with pytest.raises(Crash):
        evaluator.validate(model, pairs())
    assert [part.training for part in model.modules()] == [True, True, True, False, True]
    assert evaluator.callback_metrics == {}
    assert not list(tmp_path.rglob("*.csv"))


def test_evaluating_never_changes_the_course_of_training():
    class Noisy(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("noise", torch.rand(()))

    def trained(validate_first=False, **arguments):
        torch.manual_seed(0)
        model = Noisy(net=lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)))
        shared = torch.Generator().manual_seed(0)
        train, val = (pairs(shuffle=True, generator=shared) for _ in range(2))
        if validate_first:
            trainer().validate(model, val)
        trainer(max_epochs=2, **arguments).fit(model, train, val)
        return model

    nested = on(on_train_batch_start=lambda t, m: t.validate(m, pairs(), verbose=False))
    alone = trained(limit_val_batches=0)
    assert_same_weights(alone, trained(True, val_check_interval=2, num_sanity_val_steps=2), True)
    assert_same_weights(alone, trained(callbacks=[nested]), exact=True)


def test_the_table_and_the_profile(capsys):
    trainer(profiler="simple").test(Scored(), values([1.5]))
    printed = capsys.readouterr().out
    assert ["test_score", "1.5"] in [line.split() for line in printed.splitlines()]
    assert "Profiler summary" in printed
    trainer().test(Scored(), values([1.5]), verbose=False)
    assert "test_score" not in capsys.readouterr().out


@pytest.mark.parametrize("inference_mode", [True, False])
def test_inference_mode(inference_mode):
    seen = []
    look = on(on_test_batch_end=lambda: seen.append(torch.is_inference_mode_enabled()))
    trainer(inference_mode=inference_mode, callbacks=[look]).test(Scored(), values([1]))
    assert seen == [inference_mode]


def test_predictions():
    shuffled = values(range(7), 3, shuffle=True)
    assert torch.cat(trainer().predict(Scored(), shuffled)).tolist() == list(range(7))
    assert trainer().predict(Scored(), [values([1]), values([2])]) == [[1], [2]]
    written = []
    writer = on(on_predict_batch_end=lambda t, m, output: written.extend(output.tolist()))
    assert trainer(callbacks=[writer]).predict(Scored(), shuffled, return_predictions=False) is None
    assert written == list(range(7))


def test_sampling_twice_gives_different_predictions():
    model, predictor = Scored(), trainer()
    model.predict_step = lambda batch: torch.rand(1)
    assert predictor.predict(model, values([1])) != predictor.predict(model, values([1]))


def test_loaders_passed_earlier_serve_only_where_nothing_else_does():
    model, evaluator = Scored(), trainer()
    model.test_dataloader = lambda: values([1])
    assert evaluator.test(model, values([100])) == [{"test_score": 100}]
    assert evaluator.test(model) == [{"test_score": 1}]
    evaluator.validate(model, values([7]))
    assert evaluator.validate(model) == [{"score": 7}]
    evaluator.fit(Scored(), values([1]))
    assert evaluator.callback_metrics == {}


def test_a_step_can_have_gradients_back():
    model = Line()
    model.on_validation_model_eval = lambda: torch.set_grad_enabled(True)
    model.validation_step = lambda: model.log("slope", *torch.autograd.grad(model.w * 3, model.w))
    assert trainer(inference_mode=False).validate(model, values([1])) == [{"slope": 3}]


def test_a_keyword_only_loader_index():
    model = Line()
    model.test_step = lambda batch, batch_idx, *, dataloader_idx=0: model.seen.append(
        dataloader_idx
    )
    trainer().test(model, [values([1]), values([1])])
    assert model.seen == [0, 1]
