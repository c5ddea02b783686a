"""Each script runs under `tf.train` and under keepstep, and has to give the same result."""

import io
import json
import os
import time

import numpy as np
import pytest
import tensorflow as tf

import keepstep
from tests.support.versions import has

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


def name(path):
    return path and os.path.basename(path)


def fails(check):
    try:
        check()
    except AssertionError:
        return True
    return False


@script
def keywords_and_the_counter(lib, folder):
    ckpt = lib.Checkpoint(w=tf.Variable(1.0))
    paths = [ckpt.save(file_prefix=f"{folder}/c"), ckpt.save(f"{folder}/c", None)]
    new = lib.Checkpoint(w=tf.Variable(0.0))
    new.restore(save_path=paths[1]).assert_consumed()
    latest = lib.latest_checkpoint(checkpoint_dir=folder)
    counter = new.save_counter
    return list(map(name, [*paths, latest])), int(counter), counter.numpy(), counter.numpy().dtype


@script
def reading(lib, folder):
    path = lib.Checkpoint(w=tf.Variable(1.0)).save(f"{folder}/c")
    new = lib.Checkpoint(w=tf.Variable(0.0))
    new.read(save_path=path).expect_partial()
    return new.w.numpy(), int(new.save_counter), name(new.write(file_prefix=f"{folder}/d"))


@script
def an_asynchronous_save(lib, folder):
    ckpt = lib.Checkpoint(w=tf.Variable(1.0))
    options = lib.CheckpointOptions(experimental_enable_async_checkpoint=True)
    ckpt.write(f"{folder}/first", options=options)
    ckpt.w.assign(2.0)
    ckpt.write(f"{folder}/second", options)
    ckpt.w.assign(3.0)
    ckpt.sync()
    new = lib.Checkpoint(w=tf.Variable(0.0))
    new.read(f"{folder}/second")
    return new.w.numpy()


@script
def the_local_io_device(lib, folder):
    options = tf.train.CheckpointOptions(experimental_io_device="/job:localhost")
    ckpt = lib.Checkpoint(w=tf.Variable(1.0))
    path = lib.CheckpointManager(ckpt, folder, 2).save(options=options)
    ckpt.w.assign(0.0)
    ckpt.restore(path, options).assert_consumed()
    return ckpt.w.numpy()


@script
def numbering(lib, folder):
    ckpt = lib.Checkpoint(step=tf.Variable(7))
    manager = lib.CheckpointManager(checkpoint=ckpt, directory=folder, max_to_keep=2)
    paths = [manager.save(), manager.save(checkpoint_number=5), manager.save(ckpt.step)]
    paths.append(manager.save(checkpoint_number=tf.constant(9)))
    manager.sync()
    return list(map(name, paths)), list(map(name, manager.checkpoints))


@script
def an_interval(lib, folder):
    def start():
        step = tf.Variable(0)
        ckpt = lib.Checkpoint(step=step)
        manager = lib.CheckpointManager(ckpt, folder, 9, step_counter=step, checkpoint_interval=3)
        return step, manager

    (step, manager), paths = start(), []
    for _ in range(8):
        paths.append(manager.save())
        step.assign_add(1)
    paths += [manager.save(check_interval=False), manager.save(check_interval=False)]
    step, manager = start()
    paths.append(manager.restore_or_initialize())
    for _ in range(5):
        paths.append(manager.save())
        step.assign_add(1)
    return list(map(name, paths)), manager.checkpoint_interval


@script
def an_interval_from_a_given_step(lib, folder):
    step = tf.Variable(11)
    arguments = {"step_counter": step, "checkpoint_interval": 5, "last_checkpoint_step": 10}
    manager = lib.CheckpointManager(lib.Checkpoint(step=step), folder, 2, **arguments)
    early = manager.save()
    step.assign(15)
    return early, name(manager.save())


@script
def keeping_one_in_n_hours(lib, folder):
    now = [time.time()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: now[0])
        manager = lib.CheckpointManager(lib.Checkpoint(w=tf.Variable(1.0)), folder, 2, 1.5)
        for _ in range(11):
            now[0] += 35 * 60
            manager.save()
    return sorted({entry.partition(".")[0] for entry in os.listdir(folder) if "-" in entry})


@script
def following_a_run(lib, folder):
    lib.CheckpointManager(lib.Checkpoint(w=tf.Variable(1.0)), folder, 2).save()
    answers = [False, False, True]
    paths = lib.checkpoints_iterator(
        checkpoint_dir=folder, min_interval_secs=0.01, timeout=0, timeout_fn=lambda: answers.pop(0)
    )
    return list(map(name, paths)), answers


@script
def the_later_restore_wins(lib, folder):
    def build(value):
        inner = lib.Checkpoint(w=tf.Variable(value))
        return {"w": tf.Variable(value), "inner": inner}

    old, new = (lib.Checkpoint(**build(v)).save(f"{folder}/{v}") for v in (1.0, 2.0))
    values = []
    for order in (slice(None), slice(None, None, -1)):
        roots, parts = [lib.Checkpoint(), lib.Checkpoint()], build(0.0)
        statuses = [root.restore(path) for root, path in zip(roots, (old, new), strict=True)]
        for root in roots[order]:
            root.w, root.inner = parts["w"], parts["inner"]
        values.append((parts["w"].numpy(), parts["inner"].w.numpy()))
        for status in statuses:
            status.assert_consumed()
    return values


@script
def a_cycle_that_is_built_late(lib, folder):
    first, second = lib.Checkpoint(v=tf.Variable([3.0])), lib.Checkpoint(v=tf.Variable([4.0]))
    first.second, second.first = second, first
    path = first.save(f"{folder}/c")
    first, second = lib.Checkpoint(), lib.Checkpoint()
    status = first.restore(path)
    first.second = second
    second.first = first
    early = fails(status.assert_consumed)
    first.v, second.v = tf.Variable([0.0]), tf.Variable([0.0])
    status.assert_consumed()
    return early, first.v.numpy().tolist(), second.v.numpy().tolist()


@script
def a_late_cycle_of_modules(lib, folder):
    def link(one, other):
        one.other, other.other, one.me = other, one, one
        one.v, other.v = tf.Variable(0.0), tf.Variable(0.0)

    old, new = tf.Module(), tf.Module()
    link(old, tf.Module())
    old.other.v.assign(5.0)
    status = lib.Checkpoint(net=new).restore(lib.Checkpoint(net=old).save(f"{folder}/c"))
    link(new, tf.Module())
    status.assert_consumed()
    return new.other.v.numpy()


@script
def new_empty_containers(lib, folder):
    path = lib.Checkpoint(w=tf.Variable(1.0)).save(f"{folder}/c")
    new = lib.Checkpoint(w=tf.Variable(0.0), items=[], table={}, nested=[[], {"a": []}])
    status = new.restore(path).assert_consumed()
    new.later = []
    status.assert_consumed()
    new.items.append(tf.Variable(1.0))
    return new.w.numpy(), fails(status.assert_existing_objects_matched)


class Numbers(tf.train.experimental.PythonState):
    """Gives bytes."""

    def __init__(self, *values):
        self.values = list(values)

    def serialize(self):
        np.save(file := io.BytesIO(), self.values)
        return file.getvalue()

    def deserialize(self, string_value):
        self.values = np.load(io.BytesIO(string_value)).tolist()


class Words(Numbers):
    """Gives text, and expects TensorFlow's bytes."""

    def serialize(self):
        return json.dumps(self.values, ensure_ascii=False)

    def deserialize(self, string_value):
        self.values = json.loads(string_value.decode())


@pytest.mark.parametrize("run_script", SCRIPTS)
def test_the_result_is_tensorflows(run_script, tmp_path):
    if run_script is an_interval_from_a_given_step and not has("tensorflow", "2.20"):
        pytest.skip("needs tensorflow 2.20")
    expected = run_script(tf.train, str(tmp_path / "theirs"))
    assert run_script(keepstep, str(tmp_path / "ours")) == expected


@pytest.mark.parametrize(
    ("writer", "options", "reader"),
    [
        (keepstep, None, keepstep),
        (tf.train, None, keepstep),
        (keepstep, keepstep.CheckpointOptions("tensorflow"), tf.train),
    ],
)
def test_python_state_comes_back(writer, options, reader, path):
    writer.Checkpoint(numbers=Numbers(1, 2), words=Words("né")).write(str(path), options)
    new = reader.Checkpoint(numbers=Numbers())
    status = new.read(str(path))
    new.words = Words()
    status.assert_consumed()
    assert (new.numbers.values, new.words.values) == ([1, 2], ["né"])


def test_python_state_that_gives_text_gets_text(path):
    class Note(Words):
        def deserialize(self, string_value):
            self.got = string_value

    note = Note()
    keepstep.Checkpoint(note=note).restore(keepstep.Checkpoint(note=Note("a")).write(path))
    assert note.got == '["a"]'
