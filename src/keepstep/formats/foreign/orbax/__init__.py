"""Reads Orbax folders through tensorstore, without importing Orbax or JAX."""
