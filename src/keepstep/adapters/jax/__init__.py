"""Adapters for JAX's arrays, typed PRNG keys and pytrees. Those for Flax NNX are in `nnx.py`."""

import jax

from keepstep.adapters.jax import arrays, distributed, pytrees
from keepstep.graph import registry

registry.add(arrays.ARRAYS, jax.Array, jax.ShapeDtypeStruct, jax.core.Tracer, names=arrays.ORIGINS)
registry.add(arrays.LocalShardsAdapter(), arrays.LocalShards)
registry.capabilities["jax"] = registry.Capabilities(
    world=distributed.world, out_of_memory=lambda error: "RESOURCE_EXHAUSTED" in str(error)
)
for _adapter in pytrees.ADAPTERS:
    registry.add_rule(_adapter, _adapter.serves, first=True)
