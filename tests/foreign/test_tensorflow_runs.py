"""Run folders that TensorFlow's manager has written, or is to read."""

import codecs
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

import keepstep
from keepstep.storage.local import LocalStore
from tests.support import files
from tests.support.files import entries
from tests.support.warns import warns

TENSORFLOW = keepstep.CheckpointOptions("tensorflow")


def their_saves(run, *steps, name="ckpt", keep=3):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(0))
    manager = tf.train.CheckpointManager(checkpoint, str(run), keep, checkpoint_name=name)
    for step in steps:
        checkpoint.w.assign(step)
        manager.save(step)
    return manager


def our_manager(run, **arguments):
    return keepstep.CheckpointManager(keepstep.Checkpoint(w=np.array(0, "int32")), run, **arguments)


def our_saves(manager, *steps):
    for step in steps:
        manager.checkpoint.w[...] = step
        manager.save(step, metrics={"loss": step % 5})
    return manager


@pytest.mark.parametrize("name", ["ckpt", "modèle"])
def test_a_manager_resumes_from_tensorflows_and_never_touches_its_files(run, name):
    their_saves(run, 100, 20, 30, name=name)
    before, manager = files.snapshot(run), our_manager(run, max_to_keep=1)
    assert manager.restore_or_initialize() == str(run / f"{name}-30")
    assert (manager.checkpoint.w, manager.checkpoint.save_counter) == (30, 3)
    assert manager.save() == str(run / "ckpt-101")
    our_saves(manager, 30, 31)
    assert before.items() <= files.snapshot(run).items()
    assert files.names(manager.checkpoints) == [f"{name}-{n}" for n in (100, 20, 30)] + ["ckpt-31"]
    assert (
        our_manager(run).restore_or_initialize()
        == keepstep.latest_checkpoint(run)
        == str(run / "ckpt-31")
    )


def test_tensorflows_later_saves_are_the_latest_again(run):
    their_saves(run, 1)
    our_saves(our_manager(run), 5)
    their_saves(run, 2)
    assert keepstep.load(run)["w"] == 5  # A later time alone may be another machine's clock.
    their_saves(run, 6)
    assert files.names(keepstep.list_checkpoints(run)) == ["ckpt-1", "ckpt-2", "ckpt-5", "ckpt-6"]


@pytest.mark.parametrize("ending", [".index", ".data-00000-of-00001"])
@pytest.mark.parametrize(
    "harm", [os.remove, lambda file: files.flip(file, 9), lambda file: os.truncate(file, 9)]
)
def test_a_damaged_latest_is_passed_over_and_all_damaged_is_no_fresh_start(run, ending, harm):
    their_saves(run, 1, 2)
    harm(run / f"ckpt-2{ending}")
    with pytest.raises(keepstep.CorruptError, match=f"ckpt-2{ending}"):
        keepstep.load(run)
    with warns("damaged-checkpoint", "ckpt-1", "ckpt-2"):
        assert our_manager(run).restore_or_initialize() == str(run / "ckpt-1")
    harm(run / f"ckpt-1{ending}")
    with pytest.raises(keepstep.CorruptError, match="Every checkpoint"):
        our_manager(run).restore_or_initialize()


REWRITES = {
    "moved": lambda text: text.replace(b': "', b': "/data/old run/'),
    "from windows": lambda text: text.replace(b': "', b': "C:\\\\runs\\\\').replace(b"\n", b"\r\n"),
    "with a mark": lambda text: codecs.BOM_UTF8 + b"# edited\n" + text,
    "escaped": lambda text: text.replace("é".encode(), rb"\303\251"),
    "only the latest": lambda text: text.splitlines()[0],
}


@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=list(REWRITES))
def test_the_state_file_names_the_latest_however_it_has_travelled(run, rewrite):
    their_saves(run, 10, 9, name="é")
    (run / "checkpoint").write_bytes(rewrite((run / "checkpoint").read_bytes()))
    assert files.names(keepstep.list_checkpoints(run)) == ["é-10", "é-9"]


@pytest.mark.parametrize("rest", ["", 'th: "ck\\0pt"', f'th: "{"c" * 300}"'])
def test_without_a_sound_state_file_the_numbers_give_the_order(run, rest):
    their_saves(run, 10, 9)
    (run / "checkpoint").write_text("model_checkpoint_pa" + rest)
    with warns("damaged-state-file"):
        assert keepstep.latest_checkpoint(run) == str(run / "ckpt-10")
    os.remove(run / "checkpoint")
    assert keepstep.latest_checkpoint(run) == str(run / "ckpt-10")


def test_files_that_only_look_like_tensorflows_are_no_checkpoints(run):
    run.mkdir()
    for name in ("vectors.index", "checkpoint"):
        (run / name).write_text("something else")
    assert our_manager(run).restore_or_initialize() is None


def test_the_iterator_follows_tensorflows_manager(run):
    found = keepstep.checkpoints_iterator(run, timeout=0)
    for step in (2, 1):
        their_saves(run, step)
        assert next(found) == str(run / f"ckpt-{step}")
    assert list(found) == []


def test_a_manager_in_tensorflows_format_prunes_only_its_own_and_tensorflow_takes_over(run):
    their_saves(run, 1)
    manager = our_manager(
        run, max_to_keep=2, keep=keepstep.policies.Best("loss"), options=TENSORFLOW, blocking=False
    )
    with pytest.raises(FileExistsError, match="that TensorFlow wrote"):
        manager.save(1)
    our_saves(manager, 5, 6, 9, 7, 7).close()
    kept = ["ckpt-1", "ckpt-5", "ckpt-9", "ckpt-7"]
    assert files.names(manager.checkpoints) == kept
    assert {name.partition(".")[0] for name in entries(run)} == {"checkpoint", *kept}
    theirs = their_saves(run, keep=4)
    assert files.names(theirs.checkpoints) == kept
    theirs.checkpoint.restore(theirs.latest_checkpoint).assert_consumed()
    assert (theirs.checkpoint.w, theirs.checkpoint.save_counter) == (7, 5)


@pytest.mark.parametrize("format", ["tensorflow", "safetensors", "torch"])
def test_a_writer_that_dies_at_any_step_leaves_the_old_or_the_new(format, tmp_path, monkeypatch):
    options, folder, copies = keepstep.CheckpointOptions(format), tmp_path / "live", []
    keepstep.save(folder / "ckpt", {"w": np.zeros(3)}, options=options)

    def copying(operation):
        def act(*args):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return operation(*args)

        return act

    with monkeypatch.context() as patch:
        for name in ("create", "replace", "delete", "sync_folder"):
            patch.setattr(LocalStore, name, copying(getattr(LocalStore, name)))
        keepstep.save(folder / "ckpt", {"w": np.ones(4)}, options=options)
    sums = [keepstep.load(copy / "ckpt")["w"].sum() for copy in copies]
    assert sums == sorted(sums)
    assert set(sums) == {0, 4}
    for copy in copies:
        keepstep.save(copy / "ckpt", {"w": np.ones(2)}, options=options)
        assert len(os.listdir(copy)) <= (3 if format == "tensorflow" else 1)
        assert not [name for name in os.listdir(copy) if name.startswith(".")]
        if format == "tensorflow":
            assert (
                tf.train.load_variable(str(copy / "ckpt"), "w/.ATTRIBUTES/VARIABLE_VALUE").sum()
                == 2
            )
