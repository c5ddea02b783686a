"""The error for arrays that are given to another framework's optimizer."""

from collections.abc import Iterator

# For each package that defines arrays: the framework's name, and its module of optimizers.
_TORCH = "PyTorch", "keepstep.optim"
_TENSORFLOW = "TensorFlow", "keepstep.optim.tensorflow"
_JAX = "JAX", "keepstep.optim.jax"
_BY_PACKAGE = {
    "torch": _TORCH,
    "tensorflow": _TENSORFLOW,
    "tf_keras": _TENSORFLOW,
    "jax": _JAX,
    "jaxlib": _JAX,
    "flax": _JAX,
}


def check(value: object, algorithm: str, package: str) -> None:
    """Raise `TypeError` if `value` is an array or a model of a framework other than `package`.

    The message names the optimizer to use instead. `algorithm` is its class name, such as `"Adam"`.
    """
    own, other = _BY_PACKAGE[package], _framework_of(value)
    if other is not None and other != own:
        raise TypeError(
            f"{_spelled(own, algorithm)} is for {own[0]}, and got a {type(value).__name__} of "
            f"{other[0]}. Use {_spelled(other, algorithm)}."
        )


def check_learning_rate(value: object, algorithm: str, package: str) -> None:
    """Like `check`, for a first argument that may hold the parameters, as it does in PyTorch."""
    if isinstance(value, Iterator | list | tuple):
        value = next(iter(value), None)
    check(value, algorithm, package)


def _framework_of(value: object) -> tuple[str, str] | None:
    packages = [str(cls.__module__).partition(".")[0] for cls in type(value).__mro__]
    if "keras" in packages and hasattr(value, "value"):  # Keras 3 wraps its backend's array.
        return _framework_of(value.value)
    return next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), None)


def _spelled(framework: tuple[str, str], algorithm: str) -> str:
    return f"{framework[1]}.{algorithm.lower() if framework == _JAX else algorithm}"
