"""The private parts of TensorFlow that snapshots use. `tests/snapshots/` pins them."""

import tensorflow as tf

# The base of all that `tf.function` can take apart into tensors and put together again.
CompositeTensor = tf.__internal__.CompositeTensor
# Unlike a `tf.Module`, it lets `variables` and `trainable_variables` be assigned.
Holder = tf.__internal__.tracking.AutoTrackable
