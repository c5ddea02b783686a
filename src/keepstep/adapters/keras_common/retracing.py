"""A Keras model's traced steps, which hold as constants what `adapt` has worked out."""

from collections.abc import Callable, Iterable
from typing import Any


def refresher(model: Any, layers: Iterable[Any]) -> Callable[[], None] | None:
    """What makes a model trace its steps anew, if any of its layers can be adapted."""

    def retrace() -> None:
        for step in ("train", "test", "predict"):
            if getattr(model, f"{step}_function", None) is not None:
                getattr(model, f"make_{step}_function")(force=True)

    return retrace if any(hasattr(layer, "adapt") for layer in layers) else None
