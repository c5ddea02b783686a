"""Pairs live objects with a saved graph by path, plans a restore, and carries the plan out.

`matcher.py` walks the objects and hands each to the module for its kind: `arrays.py`,
`containers.py`, `state_objects.py` or `optimizers.py`. Those add steps to a `Plan`, which
`apply.py` verifies and applies. `dialects/` first rewrites what other tools have saved.

An *edge* is the place of a value in the saved graph. A live object *claims* the saved value that it
is matched with. To *fill* an array is to write saved values into it in place. A *recipe* stands for
a new value that can be created only after the arrays have been read. A *pass* is one walk over the
live objects: the restore itself, or a *late* one for objects that were created since.
"""
