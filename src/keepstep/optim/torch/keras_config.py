"""Converting an optimizer's hyperparameters to and from a Keras config."""

from collections.abc import Mapping
from typing import Any

from keepstep.optim import schedules
from keepstep.optim.hyperparams import takes_step

# Keras's options that change the result, and have no counterpart here.
_LACKING = (
    *("clipnorm", "clipvalue", "global_clipnorm", "weight_decay", "use_ema"),
    *("loss_scale_factor", "gradient_accumulation_steps", "adaptive_epsilon"),
)
# Options that matter only together with one of those, or that do not affect the result.
_INERT = ("ema_momentum", "ema_overwrite_frequency", "jit_compile", "is_legacy_optimizer")


def stored(value: Any) -> object:
    """Convert a hyperparameter to plain data for a config.

    A function of no arguments is called. A custom function of the step is returned unchanged.
    """
    if schedules.is_stock(value):
        return schedules.serialize(value)
    if callable(value):
        return value if takes_step(value) else float(value())
    return value.item() if hasattr(value, "item") else value


def arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments for a config, which may be one that Keras wrote."""
    if lacking := [key for key in _LACKING if config.get(key)]:
        raise ValueError(
            f"The config sets {', '.join(lacking)}, which keepstep's optimizers do not do. "
            "Remove that from the config, and do it in the training loop."
        )
    kept = {key: value for key, value in config.items() if key not in (*_LACKING, *_INERT)}
    if "use_ema" in config:  # Only the optimizers of Keras 2.11 and later have this option.
        kept.setdefault("variant", "current")
    return kept
