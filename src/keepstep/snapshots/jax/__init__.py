"""JAX: functions with parameters, Flax, Equinox and Keras, through `jax.export`."""
