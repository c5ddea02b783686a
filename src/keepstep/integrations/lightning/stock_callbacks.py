"""The state that Lightning's own callbacks leave out of a checkpoint, or fail to load from it.

This has all uses of their private attributes. `tests/trainers/test_lightning_callbacks.py` fails if
those change, or if Lightning gains a callback.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch.nn.utils import prune

from keepstep.adapters.torch import supplements
from keepstep.integrations.common import callbacks
from keepstep.integrations.common.overriding import shadowed
from keepstep.integrations.lightning import private
from keepstep.integrations.lightning.packages import module_of, package_of

_AVERAGING, _FINETUNING = "StochasticWeightAveraging", "BaseFinetuning"


def capture(trainer: Any) -> dict[str, Any]:
    """Return the state that the callbacks do not save, as tensors and plain values."""
    state = {
        "pruned": _pruned(trainer.lightning_module) if _of(trainer, "ModelPruning") else {},
        "tickets": [
            {"initial": initial.detach().cpu(), "is_live": initial.data_ptr() == live.data_ptr()}
            for initial, live in _tickets(trainer)
        ],
        "found": {name: value for name, value in _found(trainer).items() if value is not None},
        "spikes": [
            deepcopy(supplements.metric_state(one.running_mean))
            for one in _of(trainer, "SpikeDetection")
        ],
    }
    return {name: part for name, part in state.items() if part}


def needing_capture(trainer: Any) -> list[str]:
    """Return the callbacks that cannot resume exactly without a result of `capture`."""
    return [name for name in ("BatchSizeFinder", "ModelPruning") if _of(trainer, name)]


def prepare_load(trainer: Any, hooks: ExitStack) -> None:
    """Let Lightning load the checkpoints of these callbacks, until `hooks` is closed."""
    for one in _of(trainer, "SpikeDetection"):  # Its `load_state_dict` uses the wrong name.
        hooks.enter_context(shadowed(one, running=one.running_mean))


def skip_searches(trainer: Any, until: ExitStack) -> None:
    """Keep the finders from searching again. That would also discard the loaded checkpoint."""
    for name, method in (
        ("LearningRateFinder", "lr_find"),
        ("BatchSizeFinder", "scale_batch_size"),
    ):
        for one in _of(trainer, name):
            until.enter_context(shadowed(one, **{method: lambda *_: None}))


def with_loadable_weights(
    trainer: Any, checkpoint: dict[str, Any], saved: dict[str, Any]
) -> dict[str, Any]:
    """Return a checkpoint whose weights have the keys that the module has now, pruned or not."""
    if "pruned" not in saved or "state_dict" not in checkpoint:
        return checkpoint
    loadable, live = checkpoint["state_dict"].copy(), _pruned_names(trainer.lightning_module)
    for name, parts in saved["pruned"].items():
        for suffix in ("", "_orig", "_mask"):
            loadable.pop(name + suffix, None)
        if name in live:
            loadable |= {f"{name}_orig": parts["original"], f"{name}_mask": parts["mask"]}
        else:
            loadable[name] = parts["original"] * parts["mask"]
    return checkpoint | {"state_dict": loadable}


def restore_found(trainer: Any, saved: dict[str, Any]) -> None:
    """Set the attributes that the finders had chosen."""
    parsing = module_of(type(trainer), "utilities.parsing")
    for name, value in saved.get("found", {}).items():
        parsing.lightning_setattr(trainer.lightning_module, name, value)


def restore(trainer: Any, saved: dict[str, Any]) -> None:
    """Load the rest of a result of `capture`, once Lightning has restored the optimizers."""
    module, live = trainer.lightning_module, _pruned_names(trainer.lightning_module)
    for path, parts in saved.get("pruned", {}).items():
        owner, _, name = path.rpartition(".")
        layer = module.get_submodule(owner)
        if path not in live:
            weight = getattr(layer, name)
            weight.data.copy_(parts["original"])
            prune.custom_from_mask(layer, name, parts["mask"].to(weight.device))  # type: ignore[no-untyped-call]
        # The next pruning reads the product that the last forward pass has computed.
        setattr(layer, name, parts["used"].to(getattr(layer, name).device))
    for (initial, weight), ticket in zip(_tickets(trainer), saved.get("tickets", ()), strict=False):
        # On a CPU, resetting a weight makes it share its memory with the initial one.
        initial.data = weight.data if ticket["is_live"] else ticket["initial"].to(initial.device)
    for one, state in zip(_of(trainer, "SpikeDetection"), saved.get("spikes", ()), strict=False):
        supplements.load_metric(one.running_mean.to(module.device), state)
    for one in _of(trainer, _AVERAGING):
        _resume_averaging(trainer, one)


def have_start_hooks(trainer: Any) -> bool:
    """Return whether anything that runs at an epoch's start could change saved state."""
    hooked = (trainer.lightning_module, *trainer.callbacks)
    return bool(_of(trainer, _AVERAGING) or _of(trainer, _FINETUNING)) or any(
        callbacks.has_own_hook(one, "on_train_epoch_start") for one in hooked
    )


def rewindable(trainer: Any) -> dict[str, Any]:
    """Return the callbacks that must be rewound before their epoch's start runs again, by name."""
    finetuning, averaging = _of(trainer, _FINETUNING), _of(trainer, _AVERAGING)
    return {
        name: one
        for name, one in callbacks.by_name(trainer.callbacks).items()
        # `StochasticWeightAveraging` skips an epoch that it has already averaged.
        if one in finetuning or not (callbacks.is_stock(one) or one in averaging)
    }


def _of(trainer: Any, name: str) -> list[Any]:
    cls = getattr(package_of(type(trainer)).callbacks, name)
    return [one for one in trainer.callbacks if isinstance(one, cls)]


def _resume_averaging(trainer: Any, callback: Any) -> None:
    """Give the callback its scheduler and its count, which it creates only at an epoch's start."""
    vars(callback).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)
    if callback._scheduler_state is None or callback._initialized:
        return
    groups = trainer.optimizers[0].param_groups
    restored = [dict(group) for group in groups]
    with private.showing_epoch(trainer, callback._latest_update_epoch):
        callback.on_train_epoch_start(trainer, trainer.lightning_module)
    for group, settings in zip(groups, restored, strict=True):
        group.update(settings)


def _pruned_names(module: torch.nn.Module) -> list[str]:
    weights = dict(module.named_parameters())
    masked = [name.removesuffix("_mask") for name, _ in module.named_buffers()]
    return [name for name in masked if f"{name}_orig" in weights]


def _pruned(module: torch.nn.Module) -> dict[str, dict[str, torch.Tensor]]:
    found = {}
    for path in _pruned_names(module):
        owner, _, name = path.rpartition(".")
        layer = module.get_submodule(owner)
        found[path] = {
            "original": getattr(layer, f"{name}_orig").detach().cpu(),
            "mask": getattr(layer, f"{name}_mask").bool().cpu(),
            "used": getattr(layer, name).detach().cpu(),
        }
    return found


def _tickets(trainer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each initial weight that the lottery ticket hypothesis resets to, with the live one."""
    for callback in _of(trainer, "ModelPruning"):
        for kept in (callback._original_layers or {}).values():
            for number, name in kept["names"]:
                layer = callback._parameters_to_prune[number][0]
                yield (
                    getattr(kept["data"], name),
                    getattr(layer, f"{name}_orig", getattr(layer, name)),
                )


def _found(trainer: Any) -> dict[str, Any]:
    """Return the attributes that the finders set on the module or the data module, by name."""
    module, parsing = trainer.lightning_module, module_of(type(trainer), "utilities.parsing")
    names = [one._batch_arg_name for one in _of(trainer, "BatchSizeFinder")]
    for one in _of(trainer, "LearningRateFinder"):
        names += (
            [one._attr_name] if one._attr_name else ["lr", "learning_rate"]
        ) * one._update_attr
    return {
        n: parsing.lightning_getattr(module, n)
        for n in names
        if parsing.lightning_hasattr(module, n)
    }
