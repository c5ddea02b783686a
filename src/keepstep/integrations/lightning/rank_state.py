"""The per-rank state that Lightning's checkpoints lack, as tensors and plain values."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from keepstep import RandomState
from keepstep.adapters.torch import supplements
from keepstep.integrations.common import live_objects
from keepstep.integrations.lightning import private, training_data


def capture(trainer: Any, *, in_epoch: bool) -> dict[str, Any]:
    """Return this rank's RNG state, loader states, pending gradients and running metrics."""
    about_to_reset = {id(metric) for metric in private.metrics_about_to_reset(trainer)}
    metrics = _metrics(trainer.lightning_module).items()
    return {
        "generators": RandomState().state_dict(),
        "loaders": training_data.loader_states(trainer),
        "fetching": training_data.fetching_state(trainer) if in_epoch else None,
        "gradients": _gradients(trainer) if _has_unused_gradients(trainer, in_epoch) else {},
        "logs": private.running_logs(trainer),
        "metrics": {
            name: deepcopy(supplements.metric_state(metric))
            for name, metric in metrics
            if id(metric) not in about_to_reset
        },
    }


def storable(state: dict[str, Any]) -> dict[str, Any]:
    """Convert NumPy's RNG state in a result of `capture` to tensors, for `torch.load`."""
    return state | {"generators": _as_tensors(state["generators"])}


def restore(trainer: Any, state: dict[str, Any]) -> None:
    """Load a result of `capture`, except for the loader states."""
    module = trainer.lightning_module
    for name, param in module.named_parameters():
        saved = state["gradients"].get(name)
        if saved is not None and saved.is_sparse:
            param.grad = saved.to(param.device)
        elif saved is not None:
            param.grad = torch.zeros_like(param)
            _local(param.grad).copy_(saved)
    for name, metric in _metrics(module).items():
        if name in state["metrics"]:
            supplements.load_metric(metric, state["metrics"][name])
    private.set_running_logs(trainer, state["logs"])
    RandomState().load_state_dict(state["generators"])


def watch_steps(trainer: Any) -> None:
    """Watch the optimizers under manual optimization, to know which gradients a step has used."""
    if not trainer.lightning_module.automatic_optimization:
        for optimizer in trainer.optimizers:
            live_objects.watch_steps(optimizer)


def _as_tensors(tree: object) -> object:
    if isinstance(tree, dict):
        return {key: _as_tensors(part) for key, part in tree.items()}
    return torch.tensor(tree) if isinstance(tree, np.ndarray) else tree


def _has_unused_gradients(trainer: Any, in_epoch: bool) -> bool:
    if trainer.lightning_module.automatic_optimization:
        return in_epoch and private.is_accumulating(trainer)
    return any(map(live_objects.has_unused_gradients, trainer.optimizers))


def _gradients(trainer: Any) -> dict[str, torch.Tensor]:
    named = trainer.lightning_module.named_parameters()
    return {name: _local(param.grad).cpu() for name, param in named if param.grad is not None}


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _metrics(module: torch.nn.Module) -> dict[str, Metric]:
    return {name: part for name, part in module.named_modules() if isinstance(part, Metric)}
