"""Model-level helpers for both versions of Keras: storing the config, and retracing steps."""

import json
import warnings
from collections.abc import Callable, Iterable

from keepstep.adapters.keras_common import Layer, Model
from keepstep.graph.adapter import Info
from keepstep.runtime.errors import printable


def config_info(package: str, model: Model, serialize: Callable[[Model], object]) -> Info:
    """Return a model's config as JSON, or the reason why it has none.

    The result is stored beside the model's values, for `load_model`. The values are saved either
    way.
    """
    try:
        with warnings.catch_warnings():
            # The warnings are about loading the config, which may never be done.
            warnings.simplefilter("ignore")
            return {"package": package, "config": json.dumps(serialize(model))}
    except Exception as error:
        return {
            "package": package,
            "no_config": printable(" ".join(str(error).split())[:300] or repr(error)),
        }


def step_retracer(model: Model, layers: Iterable[Layer]) -> Callable[[], None] | None:
    """Return a function that retraces a model's steps, or `None` if no layer has `adapt`.

    A traced step holds the results of `adapt` as constants, so a restore does not change them.
    """

    def retrace() -> None:
        for step in ("train", "test", "predict"):
            if getattr(model, f"{step}_function", None) is not None:
                getattr(model, f"make_{step}_function")(force=True)

    return retrace if any(hasattr(layer, "adapt") for layer in layers) else None
