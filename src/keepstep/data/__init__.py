"""Resuming data loaders in the middle of an epoch."""
