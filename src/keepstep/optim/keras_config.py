"""Converting an optimizer's hyperparameters and weights to and from Keras's forms."""

from collections.abc import Collection, Mapping
from typing import Any

from keepstep.optim import schedules
from keepstep.optim.hyperparams import takes_step

CLIPPING = ("clipvalue", "clipnorm", "global_clipnorm")
# Keras's options that change the result, and that not every optimizer here has.
_OPTIONS = (
    *("clipnorm", "clipvalue", "global_clipnorm", "weight_decay", "use_ema"),
    *("loss_scale_factor", "gradient_accumulation_steps", "adaptive_epsilon"),
)
# Options that matter only together with one of those, or that do not affect the result.
_INERT = ("ema_momentum", "ema_overwrite_frequency", "jit_compile", "is_legacy_optimizer")


def stored(value: Any) -> object:
    """Convert a hyperparameter to plain data for a config.

    A function of no arguments is called. A custom function of the step is returned unchanged.
    """
    if schedules.is_stock(value) or schedules.has_counterpart(value):
        return schedules.serialize(value)
    if callable(value):
        return value if takes_step(value) else float(value())
    return value.item() if hasattr(value, "item") else value


def arguments(config: Mapping[str, Any], supported: Collection[str] = ()) -> dict[str, Any]:
    """Return the constructor's arguments for a config, which may be one that Keras wrote.

    `supported` names those of Keras's further options that the constructor takes.
    """
    lacking = [key for key in _OPTIONS if key not in supported]
    if used := [key for key in lacking if config.get(key)]:
        raise ValueError(
            f"The config sets {', '.join(used)}, which keepstep's optimizers do not do. "
            "Remove that from the config, and do it in the training loop."
        )
    kept = {key: value for key, value in config.items() if key not in (*lacking, *_INERT)}
    if "use_ema" in config:  # Only the optimizers of Keras 2.11 and later have this option.
        kept.setdefault("variant", "current")
    return kept


def has_vhat_placeholders(given: int, expected: int) -> bool:
    """Whether `given` weights for Adam are the `expected` ones and one more for each variable.

    The oldest Keras versions list a placeholder for each variable's `vhat` even without AMSGrad.
    """
    return given == expected // 2 * 3 + 1
