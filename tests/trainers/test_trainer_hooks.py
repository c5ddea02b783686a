"""The private parts of Trainer that keepstep stands on."""

import inspect

import pytest
import transformers

import keepstep
from keepstep.integrations.transformers import KeepstepMixin, KeepstepTrainer, private
from tests.support.warns import warns
from tests.trainers.with_trainer import build, train


def test_trainer_calls_its_hooks_in_the_order_that_is_relied_on():
    source = inspect.getsource(transformers.Trainer._inner_training_loop)
    order = ["set_initial_training_values", "_init_training_state", "_prepare_for_training"]
    order += ["_tr_loss", "_globalstep_last_logged", "on_epoch_begin", "_run_epoch"]
    places = [source.index(f".{name}") for name in [*order, "_finalize_training"]]
    assert places == sorted(places)


def test_trainers_own_save_has_no_step_that_is_unknown():
    called = set(transformers.Trainer._save_checkpoint.__code__.co_names)
    assert {name for name in called if name.startswith(("_", "save_", "store_"))} == {
        *("__class__", "__name__", "_get_output_dir", "_push_from_checkpoint", "store_flos"),
        *("_save_optimizer_and_scheduler", "_save_rng_state", "_save_scaler", "save_model"),
        *("save_only_model", "save_strategy", "save_to_json", "save_total_limit"),
    }


@pytest.mark.parametrize("hook", private.HOOKS)
def test_a_version_that_lacks_a_hook_is_refused(hook, monkeypatch, run):
    monkeypatch.delattr(transformers.Trainer, hook)
    with pytest.raises(keepstep.UnsupportedError, match=f"lacks {hook}.*5.3 to"):
        build(run)


def test_a_version_whose_hook_has_other_arguments_is_refused(monkeypatch, run):
    monkeypatch.setattr(transformers.Trainer, "_run_epoch", lambda self, loader: None)
    with pytest.raises(keepstep.UnsupportedError, match=r"_run_epoch\(epoch=\)"):
        build(run)


def test_the_mixin_has_to_come_first():
    with pytest.raises(TypeError, match="first among the bases"):
        type("Wrong", (transformers.Seq2SeqTrainer, KeepstepMixin), {})


def test_an_override_that_is_no_longer_called_is_told_of(run):
    class Extended(KeepstepTrainer):
        def _save_optimizer_and_scheduler(self, output_dir):
            raise AssertionError

    with warns("bypassed-hook", "_save_optimizer_and_scheduler"):
        train(run / "a", Extended)
    train(
        run / "b", Extended, more={"checkpointing": {"harmless": ["_save_optimizer_and_scheduler"]}}
    )
