"""The config of a Keras model, which is stored beside its values for `load_model`."""

import json
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from keepstep.graph.adapter import Info
from keepstep.runtime.errors import printable


def config_info(package: str, model: Any, serialize: Callable[[Any], Any]) -> Info:
    """A model's config as JSON, or else why it has none. The values are saved either way."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about loading it, which may never be done.
            return {"package": package, "config": json.dumps(serialize(model))}
    except Exception as error:
        return {
            "package": package,
            "no_config": printable(" ".join(str(error).split())[:300] or repr(error)),
        }


def step_retracer(model: Any, layers: Iterable[Any]) -> Callable[[], None] | None:
    """What makes a model trace its steps anew, if any of its layers can be adapted."""

    def retrace() -> None:
        for step in ("train", "test", "predict"):
            if getattr(model, f"{step}_function", None) is not None:
                getattr(model, f"make_{step}_function")(force=True)

    return retrace if any(hasattr(layer, "adapt") for layer in layers) else None
