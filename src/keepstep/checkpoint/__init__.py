"""The public API for single checkpoints: `Checkpoint`, `save`, `load` and `Reader`."""
