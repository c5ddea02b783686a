"""Code that Keras 3 and Keras 2 (`tf_keras`) share. It imports neither."""
