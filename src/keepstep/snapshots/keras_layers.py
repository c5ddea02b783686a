"""Keras 3 layers as functions of their weights, for the PyTorch and JAX backends."""

from collections.abc import Sequence
from typing import Any

import keras

from keepstep.snapshots import introspection
from keepstep.snapshots.description import Role, UnfaithfulError


class KerasTraceable:
    """Calls a network with other values in place of its Keras variables, so it can be traced."""

    def __init__(self, root: object) -> None:
        self._root = root
        found = introspection.walk(root, lambda part: isinstance(part, keras.Layer))
        self._layers = [part for _, part in found if isinstance(part, keras.Layer)]
        unique = {id(v): v for layer in self._layers for v in layer.variables}
        self.variables = list(unique.values())
        self.names = introspection.distinct([v.path.replace(".", "_") for v in self.variables])
        trained = {id(v) for layer in self._layers for v in layer.trainable_variables}
        self.roles: list[Role] = ["trainable" if key in trained else "state" for key in unique]

    def call(
        self, name: str, values: Sequence[object], args: Sequence[object]
    ) -> tuple[Any, dict[int, Any]]:
        """Call the method `name` with `values` in place of the variables.

        Returns the method's output, and the values that it assigned, by variable index.
        """
        if unbuilt := [layer.name for layer in self._layers if not layer.built]:
            raise UnfaithfulError(
                f"{unbuilt[0]} is not built. Call it, or keepstep.create_variables, first"
            )
        with keras.StatelessScope(list(zip(self.variables, values, strict=True))) as scope:
            before = list(map(scope.get_current_value, self.variables))
            output = introspection.method(self._root, name)(*args)
        after = enumerate(map(scope.get_current_value, self.variables))
        return output, {index: value for index, value in after if value is not before[index]}
