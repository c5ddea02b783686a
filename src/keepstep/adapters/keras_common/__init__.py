"""Code that the adapters for Keras 3, Keras 2 (`tf_keras`) and TensorFlow share.

It imports none of them at run time. The aliases here name a class of either version of Keras.
"""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import keras
    import tensorflow as tf
    import tf_keras

Layer: TypeAlias = "keras.Layer | tf_keras.layers.Layer"
Model: TypeAlias = "keras.Model | tf_keras.Model"
Optimizer: TypeAlias = (
    "keras.Optimizer | tf_keras.optimizers.Optimizer | tf.compat.v1.train.Optimizer"
)
SymbolicTensor: TypeAlias = "keras.KerasTensor | tf_keras.src.engine.keras_tensor.KerasTensor"
Variable: TypeAlias = "keras.Variable | tf.Variable"
