"""Doing something just before the next step of any optimizer.

The hook is PyTorch's global one, so that it also comes before an optimizer that is not tracked.
It exists only while something waits for a step.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from keepstep.adapters.torch import private

_actions: dict[Callable[[], None], None] = {}
_handles: list[RemovableHandle] = []


def call(action: Callable[[], None]) -> Callable[[], None]:
    """Have an action called once, before the next step. Returns a function that cancels that."""
    _actions[action] = None
    if not _handles:
        _handles.append(register_optimizer_step_pre_hook(_hook))
    return partial(_cancel, action)


def _cancel(action: Callable[[], None]) -> None:
    _actions.pop(action, None)
    while _handles and not _actions:
        _handles.pop().remove()


def _hook(*_: object) -> None:
    if torch.compiler.is_compiling():  # Waiting would split the user's graph.
        return
    for action in list(_actions):
        action()
        _actions.pop(action, None)
    # PyTorch is iterating over its hooks. One that has to stay for now does nothing.
    if _handles and not _actions and private.runs_last(_handles[-1]):
        _handles.pop().remove()
