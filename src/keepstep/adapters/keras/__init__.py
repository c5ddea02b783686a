"""Adapters for the variables, layers, metrics, RNGs and optimizers of Keras 3, on any backend."""

import keras

from keepstep.adapters.keras import hooks, layers, optimizers, private, variables
from keepstep.graph import registry

registry.add(variables.VARIABLES, keras.Variable, names=("keras",))
registry.add(layers.LayerAdapter(), keras.layers.Layer)
registry.add(layers.PartAdapter(), keras.metrics.Metric, keras.random.SeedGenerator)
registry.add(layers.StackAdapter(), layers.Stack)
registry.add(layers.BoundariesAdapter(), layers.Boundaries, names=(layers.BoundariesAdapter.name,))
registry.add(layers.TRACKED_ITEMS, *private.WRAPPERS)
# Both are registered, since the TensorFlow backend puts its own base class between the two.
registry.add(optimizers.KerasOptimizerAdapter(), keras.optimizers.Optimizer, private.BaseOptimizer)
registry.add(optimizers.FirstScaleAdapter(), optimizers.FirstScale)
registry.capabilities["keras"] = registry.Capabilities(
    generator=variables.GlobalRandom(), watch=hooks.watch, on_create=hooks.on_create
)
