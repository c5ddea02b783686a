"""Turns a save inside `tf.function` into an op, which saves each time that the function runs."""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any

import tensorflow as tf

from keepstep.adapters.tensorflow import private
from keepstep.graph.capture import Capture
from keepstep.runtime.errors import UnsupportedError


def add_to_graph(
    save: Callable[..., object], root: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tf.Tensor:
    """Add an op that calls `save(*args, **kwargs)`, and return its result as a string tensor.

    Symbolic tensors among the arguments are replaced by their values. `root` is what gets saved.
    """
    if private.is_compiled_by_xla():
        raise UnsupportedError(
            "A function with jit_compile=True cannot save, since XLA cannot run Python code. Save "
            "in the function that calls it, or outside."
        )
    context = tf.distribute.get_replica_context()
    if context is not None and context.num_replicas_in_sync > 1:
        raise UnsupportedError(
            "A save inside strategy.run would happen once for each replica. Save after "
            "strategy.run has returned."
        )
    symbolic: list[tf.Tensor] = []
    _replaced((args, kwargs), symbolic.append)

    def run(*values: tf.Tensor) -> str:
        given = iter(values)
        own_args, own_kwargs = _replaced((args, kwargs), lambda _: _plain(next(given)))
        try:
            return str(save(*own_args, **own_kwargs) or "")
        except SystemExit as leaving:
            _keep_exit_status(leaving)
            raise

    # `tf.function` keeps two ops in order only if they use the same resource. So each resource is
    # used just before and just after the save.
    arguments = [v for v in (*args, *kwargs.values()) if isinstance(v, tf.Variable)]
    handles = [*_handles(_replaced(root, lambda _: None)), *_handles(arguments)]
    with tf.control_dependencies([_touch(handle) for handle in handles]):
        path = tf.py_function(run, symbolic, tf.string)
    with tf.control_dependencies([path]):
        for handle in handles:
            _touch(handle)
    return tf.ensure_shape(path, ())


def _keep_exit_status(leaving: SystemExit) -> None:
    """Make the process exit as `leaving` would, once the op's failure reaches the top uncaught.

    A manager exits after its save for a signal. TensorFlow turns that into a `tf.errors.OpError`,
    whose exit status would tell a scheduler that the job has failed.
    """
    earlier = sys.excepthook

    def hook(cls: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, tf.errors.OpError) and f"SystemExit: {leaving.code}" in error.message:
            raise leaving
        earlier(cls, error, trace)

    sys.excepthook = hook


def _replaced(tree: Any, replace: Callable[[tf.Tensor], object]) -> Any:
    """Replace the symbolic tensors in plain containers. One that has none is returned as it is."""
    if tf.is_symbolic_tensor(tree):
        return replace(tree)
    if type(tree) not in (dict, list, tuple):
        return tree
    old = list(tree.values() if isinstance(tree, Mapping) else tree)
    new = [_replaced(item, replace) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return tree
    return dict(zip(tree, new, strict=True)) if isinstance(tree, Mapping) else type(tree)(new)


def _plain(value: tf.Tensor) -> object:
    """Convert a path to text and a flag to `bool`. A save accepts any other tensor as it is."""
    if value.shape.rank == 0 and value.dtype == tf.string:
        return value.numpy().decode()
    return bool(value) if value.shape.rank == 0 and value.dtype == tf.bool else value


def _handles(root: object) -> Iterator[tf.Tensor]:
    """Yield the handle of each variable, iterator and table that a save of `root` reads."""
    capture = Capture(listing=True)
    with tf.init_scope():
        capture.walk(root)
    for obj in (capture.objects or {}).values():
        yield from private.resource_handles(obj)


def _touch(handle: tf.Tensor) -> tf.Tensor:
    """Add an op that uses any kind of resource, without reading or changing its contents."""
    with tf.device(None):
        return tf.raw_ops.VarIsInitializedOp(resource=handle)
