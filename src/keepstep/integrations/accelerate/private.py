"""Every use of a private part of `Accelerator`. `tests/trainers/test_accelerate.py` pins them."""

import sys
from types import FrameType
from typing import Any

from keepstep.data.trainers import LoaderHooks
from keepstep.integrations.common.hooks import check_hooks
from keepstep.runtime.warnings import WarningScope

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


class _LoaderHooks(LoaderHooks):
    """What a `ResumableLoader` needs to know about accelerate."""

    def shards_loaders(self) -> bool:
        state = sys.modules.get("accelerate.state")  # Creating an `Accelerator` initializes it.
        return state is not None and bool(state.is_initialized())

    def on_dataset_access(self, caller: FrameType | None, warnings: WarningScope) -> None:
        if caller is not None and caller.f_code.co_name == "skip_first_batches":
            warnings.warn(
                "loader-rebuilt",
                "skip_first_batches makes a new loader without the ResumableLoader around it, so "
                "the rest of this epoch may repeat or miss samples. Call loader.set_epoch(epoch) "
                "and loader.skip(n - loader.index) instead. In a Trainer, do that in "
                "get_resumed_dataloader.",
            )


LOADER_HOOKS = _LoaderHooks()
