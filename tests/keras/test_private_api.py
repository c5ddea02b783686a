"""Each private part of Keras 3 that `adapters/keras/private.py` uses."""

import keras

from keepstep.adapters.keras import private


def test_the_hooked_methods_are_there():
    assert private.TRACKS in vars(private.Tracker)
    assert private.AFTER_BUILD in vars(keras.layers.Layer)
    assert private.BEFORE_UPDATE in vars(private.BaseOptimizer)
    assert hasattr(keras.Variable, private.INITIALISES_LATE)
    assert hasattr(keras.layers.Layer, private.MIRRORS_IN_TORCH) == (
        keras.backend.backend() == "torch"
    )


def test_a_layer_tracks_its_parts_and_shows_its_attributes():
    layer = keras.layers.Layer()
    layer.inner, layer.weight, layer.items = keras.layers.Dense(1), keras.Variable(1.0), []
    assert list(map(id, private.tracked(layer))) == [id(layer.weight), id(layer.inner)]
    assert private.attributes(layer)["inner"] is layer.inner
    assert isinstance(layer.items, private.WRAPPERS)


def test_a_variable_of_a_stateless_scope_gets_its_value_from_its_initializer():
    with keras.StatelessScope():
        variable = keras.Variable("zeros", shape=())
        assert private.awaits_initializer(variable)
        private.set_initializer(variable, keras.initializers.Ones())
    assert float(keras.ops.convert_to_numpy(private.raw(variable))) == 1


def test_an_optimizer_lists_its_weights():
    optimizer, weight = keras.optimizers.SGD(), keras.Variable(1.0)
    optimizer.build([weight])
    assert private.weights_of(optimizer)[0] is weight
    assert list(map(id, private.own_variables(optimizer))) == list(map(id, optimizer.variables))
