"""Reads and writes TensorFlow checkpoints without importing TensorFlow."""
