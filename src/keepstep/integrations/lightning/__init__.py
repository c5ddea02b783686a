"""Saves Lightning's checkpoints in keepstep's format, and makes `fit` resume bit for bit.

Everything here works with both the `lightning` package and `pytorch_lightning`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from keepstep.integrations.lightning import packages

if TYPE_CHECKING:
    from keepstep.integrations.lightning.exact import ExactResume as ExactResume
    from keepstep.integrations.lightning.from_checkpoint import (
        load_from_checkpoint as load_from_checkpoint,
    )
    from keepstep.integrations.lightning.plugin import KeepstepIO as KeepstepIO

# These modules import both of Lightning's packages, which takes seconds. They are imported on first
# use, because a `ResumableLoader` inside plain Lightning needs only `private.py`.
_MODULE_OF = {
    "ExactResume": "exact",
    "KeepstepIO": "plugin",
    "load_from_checkpoint": "from_checkpoint",
}

__all__ = ["ExactResume", "KeepstepIO", "load_from_checkpoint"]

packages.require_installed()


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
