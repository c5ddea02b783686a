"""A loaded TensorFlow snapshot, which checks a call's arguments and then runs its SavedModel."""

import functools
import shutil
import tempfile
import weakref
from importlib import import_module
from pathlib import Path
from typing import Any

import tensorflow as tf

from keepstep.runtime.errors import UnsupportedError
from keepstep.snapshots import nested, signatures
from keepstep.snapshots.description import CALL, Method, Program, TreeNode
from keepstep.snapshots.tensorflow import operations
from keepstep.snapshots.tensorflow.arrays import ARRAYS

GRAPH, ASSETS = "saved_model.pb", "assets"


class _Opaque:
    """Hides a value from `tf.Module`, which would search it for variables."""

    def __init__(self, methods: dict[str, Method]) -> None:
        self.methods = methods


class Snapshot(tf.Module):  # type: ignore[misc]
    """A network that was loaded without its source."""

    def __init__(self, saved_model: Any, opaque: _Opaque) -> None:
        super().__init__(name="snapshot")
        self.saved_model, self._opaque = saved_model, opaque
        self.weights = list(saved_model.variables)

    @property
    def variables(self) -> list[Any]:
        """All variables, the trainable ones first."""
        return list(self.saved_model.variables)

    @property
    def trainable_variables(self) -> list[Any]:
        """The variables that train, in the original's order."""
        return list(self.saved_model.trainable_variables)

    @property
    def signatures(self) -> dict[str, str]:
        """The signature of each method, as text."""
        return {name: signatures.show(method) for name, method in self._opaque.methods.items()}

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._invoke(CALL, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in getattr(vars(self).get("_opaque"), "methods", ()):
            raise AttributeError(f"The snapshot has no method {name!r}.")
        return functools.partial(self._invoke, name)

    def _invoke(self, name: str, /, *args: object, **kwargs: object) -> Any:
        method = self._opaque.methods[name]
        leaves = signatures.Call(method, ARRAYS, args, kwargs).leaves
        return getattr(self.saved_model, name)(*arguments(method.inputs, leaves))


def arguments(inputs: TreeNode, leaves: list[object]) -> list[object]:
    """Nest the arrays in `leaves` as the arguments of the SavedModel's function.

    Arguments that have no arrays are constants of the trace, and are left out.
    """
    given = iter(leaves)
    return [nested.builder(node, ARRAYS)(given) for node in inputs.children if nested.count(node)]


def load(program: Program, values: dict[str, Any]) -> Snapshot:
    """Build a callable snapshot from a stored program and its weights' `values` by name."""
    description = program.description
    operations.check(program.files[GRAPH])
    if description.distributions:
        _register_distributions()
    # TensorFlow loads only from a folder. Assets are read from it for as long as the model lives.
    opaque = _Opaque({method.name: method for method in description.methods})
    folder = tempfile.mkdtemp(prefix="keepstep-")
    remove = weakref.finalize(opaque, shutil.rmtree, folder, ignore_errors=True)
    for name, data in program.files.items():
        _place(Path(folder), name).write_bytes(data)
    options = tf.saved_model.LoadOptions(experimental_skip_checkpoint=True)
    saved_model = tf.saved_model.load(folder, options=options)
    if len(program.files) == 1:
        remove()
    for variable, weight in zip(saved_model.variables, description.weights, strict=True):
        variable.assign(values[weight.names[0]])
    return Snapshot(saved_model, opaque)


def _place(folder: Path, name: str) -> Path:
    """Return the path in `folder` for a stored file. Only the graph and assets are allowed."""
    if name == GRAPH:
        return folder / GRAPH
    below, _, asset = name.partition("/")
    if below != ASSETS or asset in ("", "..") or Path(asset).name != asset or "\\" in asset:
        raise ValueError(f"{name!r} is no file of a SavedModel")
    (folder / ASSETS).mkdir(exist_ok=True)
    return folder / ASSETS / asset


def _register_distributions() -> None:
    try:
        dir(import_module("tensorflow_probability").distributions)  # It loads when it is used.
    except ImportError as error:
        raise UnsupportedError(
            f"It returns distributions, and TensorFlow Probability cannot be imported ({error}). "
            "Install tensorflow-probability."
        ) from error
