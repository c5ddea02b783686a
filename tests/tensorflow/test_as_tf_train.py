"""Programs that were written for `tf.train` work with keepstep's names in its place."""

import ast
import copy
import gc
import pickle
import re
import weakref

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.checkpoint import checkpoint as tf_utilities

import keepstep
from keepstep import Checkpoint
from tests.support.processes import run_python
from tests.support.warns import warns

v1 = tf.compat.v1


def module(**values):
    made = tf.Module()
    for name, value in values.items():
        setattr(made, name, tf.Variable(value))
    return made


def nested(library, start):
    inner = library.Checkpoint(module(w=start), extra={"a": [tf.Variable(start + 1)]})
    return library.Checkpoint(inner=inner, v=tf.Variable(start + 2))


def values(checkpoint):
    found = tf_utilities.list_objects(checkpoint)
    return sorted(float(v) for v in found if isinstance(v, tf.Variable) and v.dtype == tf.float32)


def test_the_save_counter_is_fetched_from_any_graph(path):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        ckpt = Checkpoint(x=tf.Variable([3.0]))
        assert session.run(ckpt.save_counter) == 0
        session.run(tf_utilities.gather_initializers(ckpt))
        graph.finalize()
        ckpt.save(path)
        assert session.run({"n": ckpt.save_counter, "x": ckpt.x}) == {"n": 1, "x": 3}


def test_tensorflow_walks_a_checkpoint_and_leaves_it_as_it_was():
    ckpt = nested(keepstep, 1.0)
    ckpt.step, ckpt.history = 7, [0.5]
    before = list(keepstep.list_objects(ckpt))
    assert list(tf.train.TrackableView.children(ckpt)) == ["inner", "v"]
    assert tf.train.TrackableView(ckpt).descendants()[0] is ckpt
    assert values(ckpt) == [1, 2, 3]
    assert (list(keepstep.list_objects(ckpt)), type(ckpt.inner.extra["a"])) == (before, list)
    assert values(copy.deepcopy(ckpt)) == [1, 2, 3]
    assert pickle.loads(pickle.dumps(Checkpoint(step=7))).step == 7
    gone = weakref.ref(ckpt)
    del ckpt
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("restoring", [keepstep, tf.train])
def test_tensorflows_checkpoint_saves_and_restores_one_of_keepsteps(restoring, path):
    saved = tf.train.Checkpoint(state=nested(keepstep, 1.0)).write(str(path))
    late = tf.train.Checkpoint(state=Checkpoint())
    status = late.read(saved)
    late.state.v = tf.Variable(0.0)
    assert float(late.state.v) == 3
    status.expect_partial()
    new = restoring.Checkpoint(state=nested(keepstep, 5.0))
    new.read(saved).assert_consumed()
    assert values(new) == [1, 2, 3]


def test_a_saved_model_can_be_a_checkpoint_or_hold_one(tmp_path):
    net = module(w=2.0)
    net.ckpt = Checkpoint(net=net, data=iter(tf.data.Dataset.range(3)), step=1)
    tf.saved_model.save(net, tmp_path / "net")
    tf.saved_model.save(net.ckpt, tmp_path / "ckpt")
    assert float(tf.saved_model.load(tmp_path / "net").w) == 2
    assert float(tf.saved_model.load(tmp_path / "ckpt").net.w) == 2
    assert list(keepstep.list_objects(net)) == ["w"]


def test_a_keras_model_may_hold_the_checkpoint_that_saves_it(path):
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(1,))])
    before = list(keepstep.list_objects(model))
    model.ckpt = Checkpoint(model, step=1)
    model.ckpt.restore(model.ckpt.write(path)).assert_consumed()
    model.save_weights(f"{path}-weights")
    assert list(keepstep.list_objects(model)) == before


@pytest.mark.parametrize("make", [tf.Module, tf_keras.layers.Layer])
def test_a_checkpoint_among_a_modules_attributes_is_saved_with_it(make, path):
    old, new, late = make(), make(), make()
    old.w, new.w = tf.Variable(1.0), tf.Variable(0.0)
    new.state = Checkpoint(v=tf.Variable(0.0), step=0)
    new.aliases = Checkpoint(w=new.w)
    Checkpoint(net=old).write(path)  # keepstep 0.1 left both of those out.
    with warns("state-not-saved", paths=["net/state"]):
        Checkpoint(net=new).restore(path)
    Checkpoint(net=new).restore(path, keep_live="net/state")
    old.state = Checkpoint(v=tf.Variable(2.0), step=7)
    Checkpoint(net=new).restore(Checkpoint(net=old).write(path)).assert_consumed()
    status = Checkpoint(net=late).restore(path)
    late.w, late.state = tf.Variable(0.0), Checkpoint(v=tf.Variable(0.0), step=0)
    assert [(float(m.state.v), m.state.step) for m in (new, late)] == [(2, 7)] * 2
    status.assert_consumed()


def test_a_checkpoint_that_extends_an_object_around_it_is_refused(path):
    outer = module(w=1.0)
    outer.inner = module()
    outer.inner.state = Checkpoint(outer, step=1)
    with pytest.raises(keepstep.UnsupportedError, match="'inner/state'.*Give the root a name"):
        keepstep.save(path, outer)


def test_what_is_missing_is_tensorflows_error_too(path):
    keepstep.Saver({"a": tf.Variable(1.0)}).save(path)
    for call in (
        lambda: keepstep.Saver({"b": tf.Variable(1.0)}).restore(path),
        lambda: keepstep.load_checkpoint(path).get_tensor("b"),
        lambda: Checkpoint().restore(path / "b"),
    ):
        with pytest.raises(tf.errors.NotFoundError) as caught:
            call()
        error = pickle.loads(pickle.dumps(caught.value))
        assert type(error) is keepstep.errors.NotFoundError is keepstep.NotFoundError
        assert (error.message, error.error_code) == (str(caught.value), tf.errors.NOT_FOUND)


@pytest.mark.slow
def test_that_holds_before_keepstep_has_seen_any_object_of_tensorflows(path):
    script = """
        import sys, keepstep
        early = keepstep.Checkpoint()
        import tensorflow as tf
        try:
            keepstep.load(sys.argv[1])
        except tf.errors.NotFoundError:
            tf.train.Checkpoint(early=early, late=keepstep.Checkpoint())
            print("caught")
    """
    assert run_python(script, path).stdout == "caught\n"


def test_a_templates_objects_are_those_that_tensorflow_lists():
    template = v1.make_template("scope", lambda: v1.get_variable("v", ()))
    template()
    found = keepstep.list_objects(template)
    assert list(map(id, found)) == list(map(id, tf_utilities.list_objects(template)))
    assert list(dict(found)) == list(found.keys()) == ["v"]


@pytest.mark.parametrize("holder", [Checkpoint, tf.Module])
def test_a_cycle_leaves_nothing_pending(holder, path):
    old = Checkpoint(x=tf.Variable(1.0), inner=Checkpoint(y=tf.Variable(2.0)))
    old.inner.outer = old
    new = Checkpoint(x=tf.Variable(0.0))
    status = new.restore(old.write(path))
    assert status.pending == ["inner/y"]
    new.inner = holder()
    new.inner.y = tf.Variable(0.0)
    status.assert_consumed()
    assert (float(new.inner.y), keepstep.pending.active()) == (2, [])


@pytest.mark.parametrize("empty", [[], {}, ()], ids=repr)
def test_an_empty_container_is_not_pending(empty, path):
    Checkpoint(x=1, extras=empty, more={"nested": [np.ones(1)], "none": empty}).write(path)
    new = Checkpoint(x=0, more=Checkpoint(nested=[np.zeros(1)]))
    new.restore(path).assert_consumed()
    new.write(path)


def test_a_list_that_had_been_emptied_is_still_emptied_when_it_appears(path):
    new = Checkpoint()
    new.restore(Checkpoint(to_do=[]).write(path))
    new.to_do = [1, 2]
    assert new.to_do == []


def test_a_weak_reference_as_the_root_is_followed(path):
    old, new = module(x=1.0), module(x=0.0)
    ckpt = Checkpoint(weakref.ref(old))
    Checkpoint(weakref.ref(new)).restore(ckpt.write(path)).assert_consumed()
    assert float(new.x) == 1
    del old
    gc.collect()
    with pytest.raises(keepstep.UnsupportedError, match="weak reference"):
        ckpt.write(path)


def test_a_suggested_rename_keeps_the_values_that_already_fit(path):
    Checkpoint(a=module(x=1.0), b=module(y=2.0)).write(path)
    both = module(x=0.0, y=0.0)
    with pytest.raises(keepstep.MismatchError) as caught:
        Checkpoint(a=both, b=both).restore(path)
    assert "would match" not in str(caught.value)
    with pytest.raises(keepstep.MismatchError) as caught:
        Checkpoint(a=both).restore(path)
    rename = ast.literal_eval(re.search(r"rename=(.*) would match them all", str(caught.value))[1])
    Checkpoint(a=both).restore(path, rename=rename).assert_consumed()
    assert (float(both.x), float(both.y)) == (1, 2)


@pytest.mark.parametrize("seconds", [None, 0])
def test_a_snapshot_outlives_acmes_time_to_live(seconds, run):
    network = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=(1,))])
    given = {"directory": run, "example_inputs": (tf.ones((2, 1)),)}
    keepstep.Snapshotter({"net": network}, snapshot_ttl_seconds=seconds, **given).save()
    assert keepstep.load_snapshot(run / "net")(tf.ones((1, 1))) == network(tf.ones((1, 1)))
    with pytest.raises(ValueError, match="snapshot_ttl_seconds must be"):
        keepstep.Snapshotter({"net": network}, snapshot_ttl_seconds="5d", **given)
