"""The folders of Orbax, read through tensorstore. Neither Orbax nor JAX is imported."""
