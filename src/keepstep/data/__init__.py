"""Resuming data loaders in the middle of an epoch.

`ResumableLoader` counts batches, and delegates to a `ResumeStrategy` that can start an epoch at any
batch. `strategies.py` chooses that strategy.

To support a new data loader that has its own state, write a `StateAccessor` and return it from
`accessor_for`. If the loader can seek in some other way, subclass `ResumeStrategy`. Code that
imports a framework goes in that framework's module, such as `torch/strategies.py`, which
`strategies.py` lists. Code that knows a trainer's internals goes in that trainer's integration,
behind the hooks in `trainers.py`.
"""
