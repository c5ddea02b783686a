"""A TensorFlow loop with GradientTape, a tf.data iterator and a generator for noise."""

import sys

import keras
import numpy as np
import tensorflow as tf
from digest import print_digest

import keepstep
from keepstep.policies import EverySteps

keras.utils.set_random_seed(0)
features = np.random.rand(64, 4).astype("float32")
dataset = tf.data.Dataset.from_tensor_slices((features, features.sum(1, keepdims=True)))
iterator = iter(dataset.shuffle(64, seed=0).repeat().batch(8))

net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
opt = keras.optimizers.Adam(0.01)
noise = tf.random.Generator.from_seed(1)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(net(x + 0.1 * noise.normal(x.shape)) - y))
    opt.apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)
    return loss


ckpt = keepstep.Checkpoint(
    step=tf.Variable(0),
    net=net,
    optimizer=opt,  # tracked: opt
    iterator=iterator,  # tracked: iterator
    noise=noise,  # tracked: noise
)
manager = keepstep.CheckpointManager(ckpt, sys.argv[1], max_to_keep=3, when=EverySteps(5))
if manager.restore_or_initialize():
    print(f"Restored from {manager.latest_checkpoint}")

while int(ckpt.step) < 24:
    loss = train_step(*next(iterator))
    ckpt.step.assign_add(1)
    if manager.save(ckpt.step):
        print(f"Saved step {int(ckpt.step)}, loss {float(loss):.3f}")

print_digest(net.get_weights())
