"""Every use of a private part of Keras 3, and all that differs between its versions.

`tests/keras/test_private_api.py` pins each one.
"""

from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.backend.common import global_state, stateless_scope
from keras.src.backend.common import variables as common
from keras.src.optimizers import base_optimizer
from keras.src.random import seed_generator
from keras.src.saving import keras_saveable, saving_lib
from keras.src.utils import naming, tracking

BaseOptimizer: Any = base_optimizer.BaseOptimizer
BaseVariable: Any = common.Variable
Tracker: Any = tracking.Tracker
# What Keras puts in the place of the lists and dicts that a layer is given.
WRAPPERS: tuple[type, ...] = (tracking.TrackedList, tracking.TrackedDict)
if hasattr(tracking, "TrackedOrderedDict"):  # Keras 3.10 has none.
    WRAPPERS += (tracking.TrackedOrderedDict,)
snake_case: Callable[[str], str] = naming.to_snake_case

# The methods to hook.
TRACKS = "add_to_store"
AFTER_BUILD = "_lock_state"
BEFORE_UPDATE = "_filter_empty_gradients"
INITIALISES_LATE = "_deferred_initialize"
MIRRORS_IN_TORCH = "_track_variables"

_STORES = ("_trainable_variables", "_non_trainable_variables", "_variables")
_PART_STORES = ("_layers", "_metrics", "_seed_generators")
# Attributes that repeat what others hold, or that are no lasting state: `fit` and `evaluate`
# reset the compiled metrics whenever they begin.
_BOOKKEEPING = frozenset(
    (
        *_STORES,
        *_PART_STORES,
        *("_functional", "_operations", "_operations_by_depth", "_nodes", "_nodes_by_depth"),
        *("_inbound_nodes", "_outbound_nodes", "_compiled_trainable_state", "_jax_state"),
        *("_loss_tracker", "_compile_metrics", "_compile_loss"),
        *("_modules", "_parameters", "_buffers", "_torch_params"),
    )
)


def attributes(obj: Any) -> dict[str, Any]:
    """An object's attributes by name, but for Keras's bookkeeping. PyTorch files some apart."""
    held = vars(obj) | vars(obj).get("_modules", {})
    return {
        name: value
        for name, value in sorted(held.items())
        if name not in _BOOKKEEPING and not name.startswith("_self_")
    }


def tracked(obj: Any) -> list[Any]:
    """The variables and other parts that Keras tracks directly below a layer or a metric."""
    return [part for store in (*_STORES, *_PART_STORES) for part in vars(obj).get(store, ())]


def saved_attributes(obj: Any) -> Iterator[tuple[str, Any]] | None:
    """What Keras goes through to save an object, or `None` if it saves no such object."""
    is_saved = isinstance(obj, keras_saveable.KerasSaveable)
    return saving_lib._walk_saveable(obj) if is_saved else None


def all_layers(model: Any) -> list[Any]:
    """The layers of a model, at any depth."""
    return list(model._flatten_layers())


def is_graph(layer: Any) -> bool:
    """Whether a model's layers are known by their position in it."""
    return isinstance(layer, keras.Sequential | keras.Function)


def weights_of(optimizer: Any) -> list[Any]:
    """The weights that an optimizer was built for, in its order."""
    return list(optimizer._trainable_variables)


def own_variables(optimizer: Any) -> list[Any]:
    """The variables of an optimizer, without those of any that it wraps."""
    return list(optimizer._variables)


def raw(variable: Any) -> Any:
    """The backend's own array, or `None` while the variable is being built or is lent out."""
    return variable._value


def set_raw(variable: Any, value: Any) -> None:
    """Give a variable on JAX an array, past any stateless scope, which would lose it."""
    variable._direct_assign(value)


def awaits_initializer(variable: Any) -> bool:
    """Whether a variable was made in a stateless scope, and gets its value when that ends."""
    return variable._value is None and variable._initializer is not None


def set_initializer(variable: Any, initializer: Callable[..., Any]) -> None:
    """Choose the value that such a variable gets."""
    variable._initializer = initializer


def take_back_state(model: Any) -> None:
    """On JAX, `fit` lends a model's arrays to its step. This puts the latest ones back."""
    if keras.backend.backend() == "jax" and not stateless_scope.in_stateless_scope():
        # Keras 3.10 has only the second name.
        sync = model.state_sync if hasattr(model, "state_sync") else model.jax_state_sync
        sync()


def global_seeds(*, make: bool) -> Any:
    """The generator behind `keras.random`, or `None` if it has not been used."""
    if make:
        return seed_generator.global_seed_generator()
    return global_state.get_global_attribute("global_seed_generator")
