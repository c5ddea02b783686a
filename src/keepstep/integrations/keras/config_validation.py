"""Validating a stored config before Keras reads it, since Keras would import whatever it names."""

import functools
import inspect
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from keepstep import UnsupportedError

# The class names under which Keras serializes plain values.
_VALUES = frozenset(
    f"__{kind}__"
    for kind in (
        "tuple",
        "numpy",
        "tensor",
        "bytes",
        "slice",
        "ellipsis",
        "keras_tensor",
        "typespec",
        "numpy_dtype",
    )
)
# The namespaces whose functions are pure mathematics, and those whose classes are parts of a model.
_FUNCTIONS = ("activations", "losses", "metrics", "ops", "ops.nn", "ops.numpy")
_CLASSES = (
    *("", "layers", "losses", "metrics", "initializers", "regularizers", "constraints"),
    *("optimizers", "optimizers.schedules", "optimizers.legacy", "optimizers.experimental"),
    *("mixed_precision", "dtype_policies", "quantizers", "random"),
)
_BASES = frozenset(
    (
        *("Layer", "Operation", "Loss", "Metric", "Initializer", "Regularizer", "Constraint"),
        *("BaseOptimizer", "_BaseOptimizer", "OptimizerV2", "LearningRateSchedule", "Policy"),
        *("DTypePolicy", "Quantizer", "QuantizationConfig", "SeedGenerator"),
    )
)
# Layers that load a program, or unpickle one.
_PROGRAMS = ("TFSMLayer", "TorchModuleWrapper", "TensorFlowOpLayer", "JaxLayer", "FlaxLayer")
# The modules of TensorFlow whose functions an operator layer may call.
_OPERATORS = frozenset(
    f"tensorflow.python.ops.{name}"
    for name in (
        *("array_ops", "array_ops_stack", "gen_array_ops", "tensor_getitem_override", "clip_ops"),
        *("math_ops", "gen_math_ops", "special_math_ops", "sort_ops", "manip_ops", "linalg_ops"),
        *("nn_ops", "nn_impl", "gen_nn_ops", "gen_linalg_ops", "linalg.linalg_impl"),
        *("tensor_math_operator_overrides", "override_binary_operator", "image_ops_impl"),
    )
)


@dataclass
class ConfigValidator:
    """Refuses a config that names anything except Keras's own components and the user's objects.

    `package` is `keras` or `tf_keras`, `custom` has the user's `custom_objects`, and `source` is
    the checkpoint's path for error messages.
    """

    package: ModuleType
    custom: dict[str, object]
    source: str

    def check(self, config: object) -> None:
        """Check a config recursively. Some names in it are rewritten to their validated form."""
        stack = [config]
        while stack:
            item = stack.pop()
            if isinstance(item, dict):
                if "class_name" in item:
                    self._check_object(item)
                stack.extend(item.values())
            elif isinstance(item, list):
                stack.extend(item)

    def _check_object(self, item: dict[str, Any]) -> None:
        name, inner = str(item["class_name"]), item.get("config")
        inner_keys = inner if isinstance(inner, dict) else {}
        if name in _VALUES or name == "TensorShape":
            return
        if name == "__lambda__" or "lambda" in (
            inner_keys.get(f"{k}_type") for k in ("function", "output_shape")
        ):
            raise self._refusal("a lambda, which is code", "Put it into a layer class of your own")
        if name == "function":
            self._check_function(item, str(inner))
        elif self._is_users_object(item.get("registered_name") or name):
            item["registered_name"] = item.get("registered_name") or name
        elif name in _PROGRAMS or not self._is_keras_class(str(item.get("module") or ""), name):
            raise self._refusal(f"the class {name!r}", "Pass it in custom_objects")
        elif name in (
            "TFOpLambda",
            "SlicingOpLambda",
            "ClassMethod",
            "InstanceMethod",
            "InstanceProperty",
        ):
            self._check_operator(name, inner_keys)
        elif name == "Lambda" and "function_type" in inner_keys:
            # tf_keras looks these up in the module that the config names.
            for key in ("function", "output_shape"):
                if inner_keys.get(f"{key}_type") == "function":
                    self._check_function({}, str(inner_keys[key]))
            inner_keys["module"] = inner_keys["output_shape_module"] = None
        elif isinstance(inner_keys.get("vocabulary"), str):
            raise self._refusal("a vocabulary file", "Give the layer its vocabulary as a list")

    def _is_users_object(self, name: str) -> bool:
        return self.package.saving.get_registered_object(name, self.custom) is not None

    def _check_function(self, item: dict[str, Any], name: str) -> None:
        if self._is_users_object(name):
            return
        if self._is_users_object(short := name.rpartition(">")[2]):
            item["config"] = short
            return
        for namespace in _FUNCTIONS:
            if inspect.isfunction(self._lookup(namespace, name)):
                if item.get("module") != "builtins":
                    item["module"] = f"keras.{namespace}"
                return
        raise self._refusal(f"the function {name!r}", "Pass it in custom_objects")

    def _is_keras_class(self, module: str, name: str) -> bool:
        found = [self._lookup(namespace, name) for namespace in _CLASSES]
        package, _, rest = module.partition(".")
        if module and package not in ("keras", "tf_keras"):
            return False
        if rest.startswith("src."):  # A class that has no public name, such as `Functional`.
            found = [getattr(sys.modules.get(f"{self.package.__name__}.{rest}"), name, None)]
        elif not module and name in ("Functional", "TFOpLambda", "SlicingOpLambda"):
            return True
        return any(
            isinstance(cls, type)
            and cls.__name__ not in _PROGRAMS
            and not _BASES.isdisjoint(base.__name__ for base in cls.__mro__)
            for cls in found
        )

    def _check_operator(self, layer: str, config: dict[str, Any]) -> None:
        import tensorflow as tf

        name = str(config.get("function", layer))
        function = functools.reduce(lambda at, part: getattr(at, part, None), name.split("."), tf)
        if getattr(function, "__module__", None) not in _OPERATORS:
            raise self._refusal(f"the operator {name!r}", "Put it into a layer class of your own")

    def _lookup(self, namespace: str, name: str) -> object:
        found: object = self.package
        for part in (*filter(None, namespace.split(".")), name):
            found = getattr(found, part, None)
        return found

    def _refusal(self, what: str, remedy: str) -> UnsupportedError:
        return UnsupportedError(
            f"Not rebuilding the model in {self.source}, since its config names {what}. {remedy}; "
            "or build the model yourself, and restore it with a Checkpoint."
        )
