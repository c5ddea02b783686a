import sonnet as snt
import tensorflow as tf
import tf_keras

import keepstep
from tests.specimens import Run, specimen

v1 = tf.compat.v1


def taped(model, apply, *, traced=False):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        weights = list(model.trainable_variables)
        apply(tape.gradient(loss, weights), weights)

    return tf.function(step, autograph=traced) if traced else step


def run_of(model, optimizer, *, traced=False):
    def apply(gradients, weights):
        optimizer.apply_gradients(zip(gradients, weights, strict=True))

    def read():
        return [*model.variables, *optimizer.variables()]

    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer)
    return Run(ckpt, taped(model, apply, traced=traced), read, lambda: model(tf.zeros((2, 3))))


class Lazy(tf.Module):
    def __init__(self, seed, width):
        self.rng, self.seed, self.width = tf.random.Generator.from_seed(seed), seed, width
        self.kernels, self.biases = [], {}

    def __call__(self, x):
        if not self.kernels:
            for shape in (3, self.width), (self.width, 2):
                self.kernels.append(tf.Variable(tf.random.stateless_normal(shape, (self.seed, 0))))
            self.biases["out"] = tf.Variable([float(self.seed), 0.0])
            self.gain = tf.Variable(1.0 + self.seed)
        hidden = tf.tanh(x @ self.kernels[0] + self.rng.normal([self.width]))
        return self.gain * hidden @ self.kernels[1] + self.biases["out"]


@specimen
def tf_module_legacy_adam(seed, width):
    adam = tf_keras.optimizers.legacy.Adam(0.01 + seed / 100, beta_1=0.8 + seed / 100)
    return run_of(Lazy(seed, width), adam, traced=True)


@specimen
def tf_module_keepstep_rmsprop(seed, width):
    rmsprop = keepstep.optim.tensorflow.RMSprop(0.01 + seed / 100, momentum=0.5 + seed / 100)
    return run_of(Lazy(seed, width), rmsprop, traced=True)


@specimen
def tf_template_v1_adam(seed, width):
    def network(x):
        start = v1.constant_initializer(0.1 + seed)
        hidden = tf.tanh(x @ v1.get_variable("kernel", (3, width), initializer=start))
        with v1.variable_scope("head"):
            return hidden @ v1.get_variable("kernel", (width, 2), initializer=start)

    return run_of(v1.make_template(f"scope_{seed}", network), v1.train.AdamOptimizer(0.01))


@specimen
def sonnet(seed, width):
    tf.random.set_seed(seed)
    model, adam = snt.nets.MLP([width, 2]), snt.optimizers.Adam(0.01)
    ckpt = keepstep.Checkpoint(model=model, optimizer=adam)
    return Run(ckpt, taped(model, adam.apply), lambda: [*model.variables, *adam.variables], None)


class Nameless(tf_keras.layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="random_normal")
        self.add_weight(shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        return x * self.scale + self.weights[1]


@specimen
def tf_keras_sequential(seed, width):
    tf_keras.utils.set_random_seed(seed)
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [layers.Dense(width), Nameless(), layers.BatchNormalization(), layers.Dense(2)]
    )
    model.compile(tf_keras.optimizers.RMSprop(0.01 + seed / 100, momentum=0.5), "mse")

    def read():
        return [*model.variables, *model.optimizer.variables]

    return Run(
        keepstep.Checkpoint(model=model),
        model.train_on_batch,
        read,
        lambda: model(tf.zeros((2, 3))),
    )


@specimen
def tf_keras_mixed_precision(seed, width):
    tf_keras.utils.set_random_seed(seed)
    dense = tf_keras.layers.Dense
    model = tf_keras.Sequential(
        [dense(width, dtype=tf_keras.mixed_precision.Policy("mixed_float16")), dense(2)]
    )
    inner = tf_keras.optimizers.legacy.SGD(0.01, momentum=0.9)
    scaler = tf_keras.mixed_precision.LossScaleOptimizer(inner, True, 4, 2)
    model.compile(scaler, "mse")

    def read():
        return [*model.variables, *inner.variables(), scaler.loss_scale, scaler.dynamic_counter]

    return Run(
        keepstep.Checkpoint(model=model),
        model.train_on_batch,
        read,
        lambda: model(tf.zeros((2, 3))),
    )
