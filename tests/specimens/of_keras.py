"""These run on whichever backend the process has."""

import keras
import numpy as np

import keepstep
from tests.specimens import Run, specimen

layers, optimizers = keras.layers, keras.optimizers


def compiled(model, optimizer):
    model.compile(optimizer, "mse", metrics=["mae"], jit_compile=False)

    def read():
        variables = (*model.variables, *model.optimizer.variables)
        return [keras.ops.convert_to_numpy(variable.value) for variable in variables]

    def build():
        model(np.zeros((2, 3), "float32"))

    return Run(keepstep.Checkpoint(model=model), model.train_on_batch, read, build)


class Scale(layers.Layer):
    """Has weights without names, one of them in no attribute."""

    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="random_normal")
        self.add_weight(shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        return x * self.scale + self.weights[1]


class Subclassed(keras.Model):
    def __init__(self, width=4, seed=0, **kwargs):
        super().__init__(**kwargs)
        self.width, self.dropout = width, layers.Dropout(0.3, seed=seed + 1)
        self.blocks = [layers.Dense(width), keras.activations.relu, layers.BatchNormalization()]
        self.parts = {"scale": (Scale(),)}

    def build(self, shape):
        self.head = layers.Dense(2)

    def call(self, x, training=False):
        x = self.blocks[2](self.blocks[1](self.blocks[0](x)), training=training)
        return self.head(self.parts["scale"][0](self.dropout(x, training=training)))


@specimen
def keras3_subclassed(seed, width):
    keras.utils.set_random_seed(seed)
    return compiled(Subclassed(width, seed), optimizers.AdamW(0.01 + seed / 100, amsgrad=True))


@specimen
def keras3_sequential(seed, width):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [layers.Dense(width), layers.Dropout(0.3, seed=seed + 1), layers.Dense(2)]
    )
    inner = optimizers.Nadam(optimizers.schedules.CosineDecay(0.1, 9))
    return compiled(model, optimizers.LossScaleOptimizer(inner, 4.0, dynamic_growth_steps=2))


@specimen
def keras3_functional(seed, width):
    keras.utils.set_random_seed(seed)
    given, shared = keras.Input((3,)), layers.Dense(3)
    steps = layers.Reshape((3, 1))(shared(shared(given)))
    attended = layers.MultiHeadAttention(1, width)(steps, steps)
    model = keras.Model(given, layers.Dense(2)(layers.Flatten()(attended)))
    return compiled(model, optimizers.Adafactor(0.1, use_ema=True))
