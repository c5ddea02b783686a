"""Each private part of TensorFlow that `adapters/tensorflow/private.py` uses."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf
import tf_keras

from keepstep.adapters import host
from keepstep.adapters.tensorflow import private, tensors

v1, optimizers = tf.compat.v1, tf_keras.optimizers


def test_the_hooked_methods_are_there():
    assert private.ON_ATTACH in vars(private.Trackable)
    assert private.V1_MAKES_SLOTS in vars(v1.train.Optimizer)
    assert private.LEGACY_MAKES_SLOTS in vars(optimizers.legacy.Optimizer)
    assert private.LAYER_BUILDS in vars(tf_keras.layers.Layer)
    assert getattr(optimizers.Adam, private.BEFORE_UPDATE) is getattr(
        optimizers.Optimizer, private.BEFORE_UPDATE
    )


def test_a_module_wraps_its_containers_and_lists_its_children():
    module, variable = tf.Module(), tf.Variable(1.0)
    module.items, module.named, module.fixed = [variable], {"a": variable}, (variable,)
    children = private.children(module)
    assert list(children) == ["items", "named", "fixed"]
    assert all(isinstance(child, private.WRAPPERS) for child in children.values())


def test_state_outside_variables_is_told_by_class():
    assert private.has_own_state(type(iter(tf.data.Dataset.range(1))))
    assert not private.has_own_state(tf.Module)
    assert not private.has_old_style_state(tf.Module)


def test_a_large_array_passes_in_and_out_without_a_copy():
    array = host.aligned("float32", (1 << 16,))
    assert np.shares_memory(private.shared_memory(tensors.from_host(array)), array)


def test_optimizers_file_slots_under_the_keys_of_a_variable():
    weight = tf.Variable(1.0)
    old, legacy, current = v1.train.AdamOptimizer(), optimizers.legacy.Adam(), optimizers.Adam()
    for optimizer in (old, legacy, current):
        optimizer.apply_gradients([(tf.constant(1.0), weight)])
    (key,) = private.keys_of(weight)
    assert private.v1_slots(old)[key]["m"] is old.get_slot(weight, "m")
    assert private.legacy_slots(legacy)[key]["m"] is legacy.get_slot(weight, "m")
    assert private.weight_keys(current) == [key]
    assert (
        private.v1_fresh_clone(old, [weight]).get_slot(weight, "m").numpy()
        == 0
        != old.get_slot(weight, "m").numpy()
    )


def test_a_mixed_precision_weight_is_unwrapped():
    layer = tf_keras.layers.Dense(1, dtype=tf_keras.mixed_precision.Policy("mixed_float16"))
    layer.build((1, 1))
    assert private.own_weights(layer)[0] is layer.kernel
    assert type(private.unwrap(layer.kernel)) is type(tf.Variable(1.0)) is not type(layer.kernel)


def test_the_search_for_traced_functions_leaves_other_threads_alone():
    """A tuple cannot grow while a list of all objects refers to it, as in a `tf.data` thread."""
    is_done, _objects = threading.Event(), [[] for _ in range(500_000)]  # So that it takes a while.

    def build_tuples():
        while not is_done.is_set():
            tuple(time.sleep(0) for _ in range(3))

    interval = sys.getswitchinterval()
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build_tuples)
        try:
            sys.setswitchinterval(1e-5)
            found = [private.traced_functions(lambda _: False) for _ in range(10)]
        finally:
            is_done.set()
            sys.setswitchinterval(interval)
    assert (found, building.exception()) == ([[]] * 10, None)
