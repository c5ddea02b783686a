"""Finds out what a layer's `load_own_variables` would do, without changing the layer.

Most layers store their variables as they are. A layer with LoRA stores its kernel with the factors
merged in, and zeroes the factors when it loads. A custom layer may do anything.
"""

from collections.abc import Mapping

import keras
import numpy as np

from keepstep.adapters.keras import private
from keepstep.adapters.keras_common.keras_files import CannotLoadError, has_custom_storage
from keepstep.manifest import dtypes

# These layers keep state outside Keras's variables, where a `StatelessScope` does not protect it.
_UNPROTECTED = (
    keras.layers.TorchModuleWrapper,
    keras.layers.TextVectorization,
    keras.layers.StringLookup,
    keras.layers.IntegerLookup,
)
_MISSING = object()


def is_needed(layer: object) -> bool:
    """Whether a layer's loader may do more than assign one saved array to each variable."""
    is_layer = isinstance(layer, keras.layers.Layer)
    return is_layer and (getattr(layer, "lora_enabled", False) or has_custom_storage(layer))


def assignments(
    layer: keras.Layer, store: Mapping[str, dtypes.Array]
) -> list[tuple[keras.Variable, dtypes.Array]]:
    """Return the variables that a layer would assign if it loaded `store`, with their new values.

    Raises:
        CannotLoadError: The layer rejects the store, or would change more than its variables.
    """
    before = private.attributes(layer)
    if isinstance(layer, _UNPROTECTED) or any(map(_is_backend_variable, before.values())):
        raise CannotLoadError("loads state that is not in Keras's variables")
    # The scope intercepts assignments to variables, and this copy intercepts those to attributes.
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer))
    vars(copy).update({k: _detached(v) for k, v in before.items() if k in vars(layer)})
    try:
        with keras.StatelessScope(initialize_variables=False) as scope:
            copy.load_own_variables(store)
    except Exception as error:
        raise CannotLoadError(f"cannot load its saved values ({error!r:.300})") from None
    after = private.attributes(copy)
    for name in sorted(before.keys() | after.keys()):
        if not _is_same(before.get(name, _MISSING), after.get(name, _MISSING)):
            raise CannotLoadError(f"sets {name} when it loads, which is not a variable")
    new = ((variable, scope.get_current_value(variable)) for variable in layer.variables)
    # On PyTorch, the scope leaves bfloat16 as it is, whatever the variable's dtype.
    return [
        (variable, np.asarray(keras.ops.convert_to_numpy(value), dtypes.to_numpy(variable.dtype)))
        for variable, value in new
        if value is not None
    ]


def _is_backend_variable(value: object) -> bool:
    return hasattr(value, "assign") and not isinstance(value, keras.Variable)


def _detached(value: object) -> object:
    """Return a copy of a value that can be changed in place without changing the original."""
    if isinstance(value, np.ndarray) or type(value) is set:
        return value.copy()
    if isinstance(value, list):
        return list(map(_detached, value))
    if isinstance(value, dict):
        return {key: _detached(item) for key, item in value.items()}
    return value


def _is_same(old: object, new: object) -> bool:
    """Whether an attribute has the same value before and after the dry run."""
    if old is new:
        return True
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if type(old) is set:
        return bool(old == new)
    old, new = (keras.ops.convert_to_numpy(x) if keras.ops.is_tensor(x) else x for x in (old, new))
    if not all(isinstance(x, np.ndarray | np.generic | int | float | str) for x in (old, new)):
        return False
    old, new = np.asarray(old), np.asarray(new)
    return bool(np.array_equal(old, new, equal_nan=old.dtype.kind == new.dtype.kind == "f"))
