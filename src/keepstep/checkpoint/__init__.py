"""`Checkpoint`, `save` and `load`, the reader, and the status of a restore."""
