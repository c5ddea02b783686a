"""Living beside `torch.compile`, which traces into hooks and warns of global ones."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from keepstep.adapters.torch import private


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function for real, even from compiled code, at the price of a graph break."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function)(*args)  # type: ignore[no-untyped-call]
    return function(*args)


def hush_global_hook_warning() -> Callable[[], None]:
    """Silence the warning that a global forward hook will fire once more. Returns the undo."""
    warnings.filterwarnings("ignore", private.COMPILE_WARNING, UserWarning)
    added = warnings.filters[0]

    def undo() -> None:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(added)  # type: ignore[attr-defined]

    return undo
