"""Adapters for NumPy's arrays, scalars, dtypes and RNGs."""

import numpy as np

from keepstep.adapters.numpy import arrays, bulk, rng
from keepstep.graph import registry

registry.add(arrays.NumpyArrayAdapter(), np.ndarray, names=("numpy",))
registry.bulk_arrays[np.ndarray] = bulk.BulkNumpy()
registry.add(arrays.ScalarAdapter(), np.generic, names=("numpy.scalar",))
registry.add(arrays.DTypeAdapter(), np.dtype, names=("numpy.dtype",))
for _adapter in rng.ADAPTERS:
    # These are registered by rule, since naming the classes would import `numpy.random`, which is
    # slow.
    registry.add_rule(_adapter, _adapter.serves, _adapter.name, first=True)
registry.capabilities["numpy"] = registry.Capabilities(generator=rng.GlobalRandom())
