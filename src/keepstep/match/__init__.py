"""Pairs live objects with a saved graph by path, plans a restore, and carries the plan out.

`matcher.py` walks the objects and hands each to the module for its kind: `arrays.py`,
`containers.py`, `state_objects.py` or `optimizers.py`. Those add steps to a `Plan`, which
`apply.py` verifies and applies. `dialects/` first rewrites what other tools have saved.
"""
