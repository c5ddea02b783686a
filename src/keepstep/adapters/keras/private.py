"""Every use of a private API of Keras 3, and all that differs between its versions.

`tests/keras/test_private_api.py` fails if one of them changes.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import keras
from keras.src.backend.common import global_state, stateless_scope
from keras.src.backend.common import variables as common
from keras.src.optimizers import base_optimizer
from keras.src.random import seed_generator
from keras.src.saving import keras_saveable, saving_lib
from keras.src.utils import naming, tracking

BaseOptimizer: TypeAlias = base_optimizer.BaseOptimizer
BaseVariable: TypeAlias = common.Variable
Tracker: TypeAlias = tracking.Tracker
# The classes with which Keras replaces the lists and dicts that are assigned to a layer.
WRAPPERS: tuple[type, ...] = (tracking.TrackedList, tracking.TrackedDict)
if hasattr(tracking, "TrackedOrderedDict"):  # Keras 3.10 lacks this class.
    WRAPPERS += (tracking.TrackedOrderedDict,)
snake_case: Callable[[str], str] = naming.to_snake_case

# The names of the methods that `hooks.py` patches.
TRACKS = "add_to_store"
AFTER_BUILD = "_lock_state"
BEFORE_UPDATE = "_filter_empty_gradients"
INITIALISES_LATE = "_deferred_initialize"
MIRRORS_IN_TORCH = "_track_variables"

_STORES = ("_trainable_variables", "_non_trainable_variables", "_variables")
_PART_STORES = ("_layers", "_metrics", "_seed_generators")
# These attributes duplicate others, or are not lasting state. For example, `fit` and `evaluate`
# reset the compiled metrics whenever they start.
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


def attributes(obj: object) -> dict[str, object]:
    """Return an object's attributes by name, except for Keras's own bookkeeping.

    On the PyTorch backend, some attributes are kept in `_modules`.
    """
    held = vars(obj) | vars(obj).get("_modules", {})
    return {
        name: value
        for name, value in sorted(held.items())
        if name not in _BOOKKEEPING and not name.startswith("_self_")
    }


def tracked(obj: object) -> list[object]:
    """Return the variables and other parts that Keras tracks directly below a layer or a metric."""
    return [part for store in (*_STORES, *_PART_STORES) for part in vars(obj).get(store, ())]


def saved_attributes(obj: object) -> Iterator[tuple[str, object]] | None:
    """Return the attributes that Keras saves for an object, or `None` if it does not save it."""
    is_saved = isinstance(obj, keras_saveable.KerasSaveable)
    return saving_lib._walk_saveable(obj) if is_saved else None


def all_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the layers of a model, at any depth."""
    return list(model._flatten_layers())


def is_graph(layer: object) -> bool:
    """Whether a layer is a sequential or a functional model, whose layers have positions."""
    return isinstance(layer, keras.Sequential | keras.Function)


def weights_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Return the weights that an optimizer was built for, in its order."""
    return list(optimizer._trainable_variables)


def own_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Return the variables of an optimizer, without those of any optimizer that it wraps."""
    return list(optimizer._variables)


def raw(variable: keras.Variable) -> object:
    """Return the PyTorch, TensorFlow or JAX array that holds a Keras variable's value.

    It is `None` while the variable is being built, or while `fit` on JAX has taken its value.
    """
    return variable._value


def set_raw(variable: keras.Variable, value: object) -> None:
    """Set a variable's array on JAX, bypassing any `StatelessScope`, which would discard it."""
    variable._direct_assign(value)


def awaits_initializer(variable: keras.Variable) -> bool:
    """Whether a variable was created in a `StatelessScope`, and is initialized when that ends."""
    return variable._value is None and variable._initializer is not None


def set_initializer(variable: keras.Variable, initializer: Callable[..., object]) -> None:
    """Replace the initializer of a variable that has not been initialized yet."""
    variable._initializer = initializer


def take_back_state(model: keras.Model) -> None:
    """Bring a model's variables up to date on the JAX backend.

    During `fit`, Keras keeps the latest arrays outside the variables.
    """
    if keras.backend.backend() == "jax" and not stateless_scope.in_stateless_scope():
        # Keras 3.10 has only `jax_state_sync`.
        sync = model.state_sync if hasattr(model, "state_sync") else model.jax_state_sync
        sync()


def ensure_global_seeds() -> keras.random.SeedGenerator:
    """Return the `SeedGenerator` behind `keras.random`, and create it if there is none."""
    return seed_generator.global_seed_generator()


def global_seeds() -> keras.random.SeedGenerator | None:
    """Return the `SeedGenerator` behind `keras.random`, or `None` if it has not been used."""
    return global_state.get_global_attribute("global_seed_generator")
