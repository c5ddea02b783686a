"""A lazily built `tf.Module` and a shuffled `tf.data` pipeline, killed and resumed."""

import tensorflow as tf
from kill_and_resume import digits, prove

import keepstep


class Net(tf.Module):
    def __init__(self):
        self.rng, self.kernels = tf.random.Generator.from_seed(0), []

    def __call__(self, x):
        if not self.kernels:  # A restore that came before this still reaches them.
            for shape in (x.shape[-1], 32), (32, 10):
                self.kernels.append(
                    tf.Variable(tf.random.stateless_normal(shape, (0, 0), stddev=0.1))
                )
        hidden = tf.nn.relu(x @ self.kernels[0])
        return tf.nn.experimental.general_dropout(hidden, 0.2, self.rng.uniform) @ self.kernels[1]


def train(folder, tick):
    model, optimizer = Net(), tf.compat.v1.train.AdamOptimizer(0.01)
    data = iter(
        tf.data.Dataset.from_tensor_slices(digits()).repeat().shuffle(640, seed=0).batch(32)
    )
    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer, data=data, step=0)

    @tf.function
    def train_step(images, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
            )
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    with keepstep.CheckpointManager(ckpt, folder, when=keepstep.policies.EverySteps(10)) as manager:
        manager.restore_or_initialize()
        while ckpt.step < 60:
            train_step(*next(data))
            ckpt.step += 1
            manager.save(ckpt.step)
            tick(ckpt.step)
    return model.variables


if __name__ == "__main__":
    prove(train, kill_at=33)
