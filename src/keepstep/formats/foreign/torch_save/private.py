"""The one private part of PyTorch that reading its files relies on."""

from typing import Any


def storage_offset(tensor: Any) -> int | None:
    """Where in the file the storage of a tensor is, if it was loaded on to the meta device."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
