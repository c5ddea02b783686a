"""Every use of accelerate's private API.

`HOOKS` lists the attributes that keepstep needs. `tests/trainers/test_accelerate.py` checks them.
"""

import sys
from types import FrameType
from typing import Any

from keepstep.data.trainers import LoaderHooks
from keepstep.integrations.common.overriding import check_hooks
from keepstep.runtime.warnings import WarningScope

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
        "gradient_state._set_sync_gradients",
        "step",
    ),
    (),
)


def check(accelerator: object) -> None:
    """Raise `UnsupportedError` if this version of accelerate lacks anything in `HOOKS`."""
    check_hooks(accelerator, HOOKS, "accelerate")


def prepared(accelerator: Any) -> dict[str, list[object]]:
    """Return the prepared models, optimizers and schedulers and the registered objects, by kind."""
    return {kind: list(getattr(accelerator, name)) for kind, name in _LISTS.items()}


def loaders(accelerator: Any) -> list[Any]:
    """Return the loaders that have been prepared."""
    return list(accelerator._dataloaders)


def accumulation(accelerator: Any) -> dict[str, int]:
    """Return how many batches `accumulate` has counted, and whether the last ended in a step."""
    return {"batches": accelerator.step, "stepped": accelerator.sync_gradients}


def set_accumulation(accelerator: Any, state: dict[str, int]) -> None:
    """Restore the gradient accumulation count and `sync_gradients` from `accumulation`'s dict."""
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
