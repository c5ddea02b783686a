"""Resuming data loaders in the middle of an epoch.

`ResumableLoader` counts batches, and delegates to a `ResumeStrategy` that can start an epoch at any
batch. `strategies.py` chooses that strategy.

If a new loader can report and restore its position, under any method names, write a `StateAccessor`
and return it from `accessor_for`. Set its `is_complete`, or the epoch is still replayed, and check
`carries_over`. If the loader can only jump to a batch index, subclass `ResumeStrategy`.

Code that imports a framework goes in that framework's module, which `strategies.py` asks first:
`torch/strategies.py` takes every `DataLoader`. Code that knows a trainer's internals goes in that
trainer's integration, behind the hooks in `trainers.py`.
"""
