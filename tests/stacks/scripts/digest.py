"""The last line of each script prints a digest of its results. This file is not a script."""

import hashlib
from collections.abc import Mapping

import numpy as np


def print_digest(*results):
    digest = hashlib.sha256()
    for chunk in _chunks(results):
        digest.update(chunk)
    print(f"\ndigest {digest.hexdigest()}\n", end="", flush=True)


def _chunks(value):
    if hasattr(value, "state_dict"):
        value = value.state_dict()
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _chunks(item)
    else:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
        assert array.dtype.kind in "biuf", value
        # A run that has diverged would end with the same NaNs, whatever it had lost.
        assert np.isfinite(array).all(), value
        yield array.tobytes()
