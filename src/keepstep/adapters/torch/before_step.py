"""Runs callbacks just before the next step of any optimizer.

It uses PyTorch's global step hook, so that it also covers optimizers that are not tracked. The hook
is registered only while a callback is waiting.

They also run before a CUDA graph is captured, since a copy on another thread would end the capture.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from keepstep.adapters.torch import private
from keepstep.runtime import patching

_actions: dict[Callable[[], None], None] = {}
_handles: list[RemovableHandle] = []


def call(action: Callable[[], None]) -> Callable[[], None]:
    """Call `action` once, before the next step. Return a function that cancels the call."""
    _actions[action] = None
    _before_captures(True)
    if not _handles:
        _handles.append(register_optimizer_step_pre_hook(_hook))
    return partial(_cancel, action)


def _cancel(action: Callable[[], None]) -> None:
    _actions.pop(action, None)
    _before_captures(bool(_actions))
    while _handles and not _actions:
        _handles.pop().remove()


def _run_actions(*_: object) -> None:
    for action in list(_actions):
        action()
        _actions.pop(action, None)
    _before_captures(bool(_actions))


_before_captures = patching.Switch(
    patching.Patch(torch.cuda.CUDAGraph, "capture_begin", patching.before(_run_actions))
)


def _hook(*_: object) -> None:
    if torch.compiler.is_compiling():  # Running an action here would cause a graph break.
        return
    _run_actions()
    # PyTorch is iterating over its hooks, so only the last one can remove itself. Any other stays
    # registered for now, and does nothing.
    if _handles and not _actions and private.runs_last(_handles[-1]):
        _handles.pop().remove()
