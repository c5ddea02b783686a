"""One package per framework. Each is loaded when the first of its objects is met."""

from importlib import import_module

from keepstep.adapters import numpy, python
from keepstep.graph import registry

__all__ = ["numpy", "python"]

registry.add_framework("torch", lambda: import_module("keepstep.adapters.torch"))
