"""Every private API of TensorFlow and `tf_keras` that the optimizers use or implement.

TensorFlow's adapters share the functions for variables, since they are in a higher layer.
The tests in `tests/optim` and `tests/ranks` fail if one of them changes.
"""

import functools
import sys
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

import tensorflow as tf
from tensorflow.python.framework import ops

T = TypeVar("T")

Trackable: TypeAlias = tf.__internal__.tracking.Trackable
ShardedVariable: TypeAlias = tf.__internal__.distribute.ShardedVariable
# Pairs of a gradient and its variable. A gradient is a tensor, `tf.IndexedSlices` or `None`.
Pairs = list[tuple[Any, Any]]


def unwrap(variable: tf.Variable) -> tf.Variable:
    """Return the variable inside a mixed-precision `AutoCastVariable`, or else the variable."""
    return variable._variable if type(variable).__name__ == "AutoCastVariable" else variable


def whole_variable(variable: tf.Variable) -> tf.Variable:
    """Like `unwrap`, and for a replica's copy return the distributed variable."""
    variable = unwrap(variable)
    container = getattr(variable, "_distributed_container", None)
    if container is None and not isinstance(variable, tf.distribute.DistributedValues):
        container = getattr(getattr(variable, "_handle", None), "_distributed_container", None)
    return variable if container is None else container()


def key_of(variable: tf.Variable) -> Hashable:
    """Return a key that identifies a variable, also once it has passed through a `tf.function`."""
    key: Hashable = variable._shared_name if variable._in_graph_mode else variable._unique_id
    return key


def name_of(variable: tf.Variable) -> str:
    """Return a variable's name without `:0`. Its slots are named after it."""
    return str(variable._shared_name)


def in_graph_mode(variable: tf.Variable) -> bool:
    """Whether a variable has its value only in a session."""
    return bool(variable._in_graph_mode)


def strategy_of(variable: tf.Variable) -> tf.distribute.Strategy | None:
    """Return the strategy in whose scope a variable was created, if any."""
    return getattr(variable, "_distribute_strategy", None)


def colocated_with(variable: tf.Variable) -> AbstractContextManager[object]:
    """Return a context whose ops run on a variable's device."""
    # The public function of this name logs that it is deprecated.
    context: AbstractContextManager[object] = ops.colocate_with(variable)
    return context


def is_sharded(obj: object) -> bool:
    """Whether an object is a `ShardedVariable`."""
    return isinstance(obj, tf.__internal__.distribute.ShardedVariable)


def sharded_container(variable: tf.Variable) -> ShardedVariable | None:
    """Return the `ShardedVariable` that a variable is a shard of, or `None`."""
    reference = vars(variable).get("_sharded_container") or getattr(
        unwrap(variable), "_sharded_container", None
    )
    return None if reference is None else reference()


def sharded_variable(shards: list[tf.Variable], name: str) -> ShardedVariable:
    """Return the `ShardedVariable` of these shards, and create it if they have none."""
    if (whole := sharded_container(shards[0])) is None:
        with tf.init_scope():
            # The shards refer to their `ShardedVariable` only weakly.
            whole = shards[0]._keepstep_whole = ShardedVariable(shards, name)
    return whole


def needs_merge_call() -> bool:
    """Whether the current strategy's replicas can update variables only through `merge_call`."""
    return not tf.__internal__.distribute.strategy_supports_no_merge_call()


def _keras_backend() -> Any:
    """Return Keras 2's backend module, or `None` if the program has not imported Keras 2."""
    return sys.modules.get("tf_keras.src.backend")


def announce(variable: tf.Variable) -> None:
    """Have Keras 2 initialize a variable of graph mode, as it does its own."""
    if in_graph_mode(variable) and (backend := _keras_backend()) is not None:
        backend.track_variable(variable)


def keras_session(variables: Sequence[tf.Variable]) -> tf.compat.v1.Session | None:
    """Return the session that Keras 2 uses for these variables, or `None` without Keras 2."""
    return None if (backend := _keras_backend()) is None else backend.get_session(variables)


@functools.cache
def _deriving_from(cls: type, keras_base: type) -> type:
    """Return a subclass of `cls` and `keras_base`. Calling it creates an instance of `cls`."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    create = {"__new__": lambda _, *args, **kwargs: cls(*args, **kwargs)}
    return type(cls.__name__, (cls, keras_base), names | create)


class OptimizerProtocols(Trackable):  # type: ignore[misc]
    """The methods that TensorFlow's checkpoints and Keras 2 call on a legacy optimizer."""

    _HAS_AGGREGATE_GRAD = True

    def __init__(self) -> None:
        # Saved slots from `tf.train.Checkpoint` that wait for their variable, oldest first.
        self._saved_slots: dict[tuple[Hashable, str], list[Any]] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Keras 2 accepts only instances of its own base class. Deriving from that would need
        # Keras 2, and `isinstance` also consults `__class__`, in whatever order the imports came.
        legacy = sys.modules.get("tf_keras.src.optimizers.legacy.optimizer_v2")
        base = getattr(legacy, "OptimizerV2", None)
        own: type = type(self)
        return own if base is None else _deriving_from(own, base)

    def __reduce__(self) -> tuple[object, ...]:
        # `pickle` refuses the default form, since `__class__` is not the type.
        return _new, (type(self),), self.__getstate__()

    def _track(self, value: object, name: str) -> None:
        """Make `value` a child in checkpoints, which restores it if a saved value is pending."""
        if isinstance(value, tf.__internal__.tracking.Trackable):
            self._track_trackable(value, name, overwrite=True)

    def _on_new_slot(self, variable: tf.Variable, name: str, slot: tf.Variable) -> None:
        """Give a new slot the value that `tf.train.Checkpoint` has for it, if any."""
        # TensorFlow skips a restore that is older than the last one.
        for position in reversed(self._saved_slots.pop((key_of(variable), name), [])):
            position.restore(slot)

    def _create_or_restore_slot_variable(
        self, slot_variable_position: Any, slot_name: str, variable: Any, **_: object
    ) -> object:
        """Return the slot that `tf.train.Checkpoint` is to restore, or `None` to do that later."""
        if slot_name not in self._wanted_slots():
            return None
        # A variable creator, such as a template's, would take a new slot for its own variable.
        is_captured = tf.compat.v1.get_default_graph()._variable_creator_stack
        if is_sharded(variable) or (
            tf.executing_eagerly() and (tf.distribute.has_strategy() or not is_captured)
        ):
            self._create_slot(variable, slot_name)
        try:
            return self.get_slot(variable, slot_name)
        except KeyError:
            key = key_of(self._unwrap(variable)), slot_name
            self._saved_slots.setdefault(key, []).append(slot_variable_position)
            return None

    # Keras 2's `LossScaleOptimizer` and its loading of models call the following.

    @property
    def _hyper(self) -> dict[str, object]:
        return dict.fromkeys(self._hyperparameter_names())

    def _get_hyper(self, name: str) -> object:
        return getattr(self, name)

    def _set_hyper(self, name: str, value: object) -> None:
        setattr(self, name, value)

    def _create_all_weights(self, var_list: object) -> None:
        self.build(var_list)

    def _compute_gradients(
        self, loss: object, var_list: object, grad_loss: object = None, tape: object = None
    ) -> Pairs:
        return self.compute_gradients(loss, var_list, grad_loss, tape)

    def _transform_unaggregated_gradients(self, grads_and_vars: Pairs) -> Pairs:
        return grads_and_vars

    def _aggregate_gradients(self, grads_and_vars: Pairs) -> Pairs:
        return self._aggregated(grads_and_vars)

    @abstractmethod
    def _aggregated(self, pairs: Pairs) -> Pairs: ...

    @abstractmethod
    def build(self, var_list: Any) -> None: ...

    @abstractmethod
    def compute_gradients(self, loss: Any, var_list: Any, grad_loss: Any, tape: Any) -> Pairs: ...

    @abstractmethod
    def get_slot(self, var: Any, slot_name: str) -> Any: ...

    @abstractmethod
    def _hyperparameter_names(self) -> Iterable[str]: ...

    @abstractmethod
    def _wanted_slots(self) -> dict[str, float]: ...

    @abstractmethod
    def _create_slot(self, variable: Any, name: str) -> None: ...

    @abstractmethod
    def _unwrap(self, variable: Any) -> tf.Variable: ...


def _new(cls: type[T]) -> T:
    return object.__new__(cls)
