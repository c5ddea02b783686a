"""Every use of a private part of `Accelerator`. `tests/trainers/test_accelerate.py` pins them."""

from typing import Any

from keepstep.integrations.shared import check_hooks

_TESTED = "1.16.0"
_LISTS = {
    "model": "_models",
    "optimizer": "_optimizers",
    "scheduler": "_schedulers",
    "registered": "_custom_objects",
}
HOOKS = dict.fromkeys(
    (
        *_LISTS.values(),
        "_dataloaders",
        "_save_model_state_pre_hook",
        "gradient_state._set_sync_gradients",
        "step",
    ),
    (),
)


def check(accelerator: Any) -> None:
    """Raise if this version of accelerate lacks any of them."""
    check_hooks(accelerator, HOOKS, "accelerate", _TESTED)


def prepared(accelerator: Any) -> dict[str, list[Any]]:
    """What has been prepared or registered, but for loaders, by its kind."""
    return {kind: list(getattr(accelerator, name)) for kind, name in _LISTS.items()}


def loaders(accelerator: Any) -> list[Any]:
    """The loaders that have been prepared."""
    return list(accelerator._dataloaders)


def save_hooks(accelerator: Any) -> list[Any]:
    """The functions that were given to `register_save_state_pre_hook`."""
    return list(accelerator._save_model_state_pre_hook.values())


def accumulation(accelerator: Any) -> dict[str, Any]:
    """How many batches `accumulate` has counted, and whether the last one ended in a step."""
    return {"batches": accelerator.step, "stepped": accelerator.sync_gradients}


def set_accumulation(accelerator: Any, state: dict[str, Any]) -> None:
    """Put back what `accumulation` gave."""
    accelerator.step = state["batches"]
    accelerator.gradient_state._set_sync_gradients(state["stepped"])
