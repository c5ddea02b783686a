"""TensorFlow: `tf.Module`, Sonnet and Keras, as a SavedModel."""
