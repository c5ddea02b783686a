"""Inside each trainer, a script that does not resume costs the real run nothing."""

import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import keepstep
from keepstep.integrations.lightning import ExactResume, KeepstepIO
from tests.support.command import as_json, keepstep_command
from tests.support.compare import assert_same
from tests.support.files import entries, names, snapshot
from tests.support.warns import warns
from tests.trainers import with_lightning, with_trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
LAST = {"every_n_train_steps": 1, "save_last": True, "save_top_k": 1}


def as_a_stray():
    return warns("not-resumed")


def test_trainer_keeps_both_runs_and_resumes_the_one_that_is_chosen(run):
    how = {"save_total_limit": 2}
    real = with_trainer.killed(run / "a", 4, **how).checkpoint_manager
    before = snapshot(run / "a/checkpoint-3")
    with as_a_stray():
        with_trainer.killed(run / "a", 3, seed=5, **how)
    assert snapshot(run / "a/checkpoint-3") == before
    with pytest.raises(keepstep.KeepstepError, match=f"more than one run.*{real.run_id}"):
        with_trainer.train(run / "a", resume=True, **how)
    chosen = {"checkpointing": {"run_id": real.run_id}}
    resumed = with_trainer.train(run / "a", resume=True, seed=1, more=chosen, **how)
    assert_same(resumed, with_trainer.train(run / "b", **how))
    assert len(entries(run / "a")) == 4


@pytest.mark.parametrize("limit", [1, 2])
def test_trainer_loads_its_own_best_where_another_run_has_that_name(run, limit):
    how = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    with_trainer.train(run / "a", seed=5)
    before = set(entries(run / "a"))
    with as_a_stray():
        found = with_trainer.train(run / "a", save_total_limit=limit, **how)
    assert_same(found, with_trainer.train(run / "b", save_total_limit=limit, **how))
    assert before < set(entries(run / "a"))
    assert len(entries(run / "a")) == len(before) + len(entries(run / "b"))


def test_trainer_stops_after_its_step_when_it_is_preempted(run):
    class Watcher(with_trainer.Kill):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == self.step:
                trainer.checkpoint_manager.preempt()

    (trainer := with_trainer.build(run, save_steps=100)).add_callback(Watcher(2))
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    assert entries(run) == ["checkpoint-3"]


@pytest.mark.parametrize("counts_versions", [True, False])
def test_lightning_keeps_both_runs_and_resumes_the_one_that_is_chosen(run, counts_versions):
    saves = LAST | {"enable_version_counter": counts_versions}
    with_lightning.fit(run / "a", saves=saves, max_steps=3)
    [real] = as_json("ls", run / "a")["runs"]
    with as_a_stray():
        with_lightning.fit(run / "a", saves=saves, max_steps=1, seed=5)
    rows = as_json("ls", run / "a")["checkpoints"]
    assert sorted((row["run"] == real, row["step"]) for row in rows) == [
        (0, 1),
        (0, 1),
        (1, 3),
        (1, 3),
    ]
    with pytest.raises(keepstep.KeepstepError, match=f"more than one run.*{real}"):
        with_lightning.fit(run / "a", "last", saves=saves)
    with_lightning.fit(run / "a", run / "a/step=3.ckpt", saves=saves, max_steps=4, seed=1)
    resumed = with_lightning.fit(run / "a", "last", saves=saves, seed=2)
    assert_same(resumed, with_lightning.fit(run / "b", saves=saves))
    [other] = set(as_json("ls", run / "a")["runs"]) - {real}
    keepstep_command("rm", run / "a", "--run", other)
    assert as_json("ls", run / "a")["runs"] == [real]


@pytest.mark.parametrize("asked", ["last", "last.ckpt"])
def test_a_hung_lightning_job_does_not_take_last_ckpt_from_its_successor(run, asked):
    class Hang(lightning.Callback):
        def on_train_start(self, *_):
            with_lightning.fit(run / "a", "last", saves=LAST, max_steps=4, seed=1)

    with_lightning.fit(run / "a", saves=LAST, max_steps=1)
    with warns("another-writer"):
        with_lightning.fit(run / "a", "last", saves=LAST, max_steps=2, callbacks=lambda: [Hang()])
    path = asked if asked == "last" else run / "a" / asked
    with warns("forked-run"):
        steps = with_lightning.fit(run / "a", path, saves=LAST, max_steps=4, seed=2)
    assert_same(steps[0], with_lightning.fit(run / "b", saves=LAST, max_steps=4)[0])
    assert not (run / "a/step=3.ckpt").exists()  # It has not trained those steps again.


def test_one_plugin_under_a_second_trainer_begins_a_second_run(run):
    plugin = KeepstepIO()
    with_lightning.fit(run, max_steps=1, plugins=[plugin])
    with as_a_stray():
        with_lightning.fit(run, max_steps=1, plugins=[plugin])
    assert len(as_json("ls", run)["runs"]) == 2


def test_the_plugin_does_not_delete_another_runs_checkpoint(run):
    theirs, ours = KeepstepIO(), KeepstepIO()
    theirs.save_checkpoint({"step": 1}, run / "theirs.ckpt")
    ours.save_checkpoint({"step": 1}, run / "ours.ckpt")
    for name in entries(run):
        ours.remove_checkpoint(run / name)
    assert entries(run) == ["theirs.ckpt"]


def test_a_validations_metric_is_only_on_the_step_that_it_measured(run):
    at_epoch_end = ModelCheckpoint(run, "end-{step}", save_top_k=-1, save_on_train_epoch_end=True)
    each_step = ModelCheckpoint(run, "{step}", save_top_k=-1, every_n_train_steps=2)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        plugins=[KeepstepIO()],
        callbacks=[ExactResume(), each_step, at_epoch_end],
        **with_lightning.QUIET,
    )
    trainer.fit(with_lightning.Net(), *with_lightning.loaders())
    rows = as_json("ls", run)["checkpoints"]
    assert "step=6.ckpt" in names(row["path"] for row in rows)
    assert [row["name"] for row in rows if "val_loss" in row["metrics"]] == [
        "end-step=5.ckpt",
        "end-step=10.ckpt",
    ]
