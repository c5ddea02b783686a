"""Optional adapter protocols are chosen by subclassing, so a method alone would be ignored."""

import importlib
import inspect
import pkgutil

import pytest

import keepstep
from keepstep.graph import adapter as protocols
from keepstep.graph.registry import subclasses

PROTOCOLS = [
    cls
    for cls in vars(protocols).values()
    if inspect.isclass(cls) and issubclass(cls, protocols.Adapter)
]


def public_members(cls):
    return {name for name in vars(cls) if not name.startswith("_")}


def ignored_members(cls):
    """Return the members of a class that only protocols which it does not subclass have."""
    inherited = {name for one in PROTOCOLS if issubclass(cls, one) for name in public_members(one)}
    return public_members(cls) & set().union(*map(public_members, PROTOCOLS)) - inherited


def test_a_method_without_its_protocol_is_found():
    class Forgetful(keepstep.StateAdapter):
        def reseed(self, obj, seed):
            pass

    assert ignored_members(Forgetful) == {"reseed"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")  # As PyTorch imports ZeRO.
@pytest.mark.filterwarnings("ignore:::torchrl")
def test_each_built_in_adapter_subclasses_the_protocols_whose_methods_it_has():
    for package in ("adapters", "checkpoint", "data", "state"):
        root = importlib.import_module(f"keepstep.{package}")
        for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
            if module.name != "keepstep.adapters.torchrl":  # It needs C++ parts that may not load.
                importlib.import_module(module.name)
    built_in = {c for c in subclasses(protocols.Adapter) if c.__module__.startswith("keepstep.")}
    assert len(built_in) > 100
    assert {cls: names for cls in built_in if (names := ignored_members(cls))} == {}


@pytest.mark.parametrize("cls", [keepstep.ContainerAdapter, keepstep.StateAdapter])
def test_a_user_sees_few_methods_and_has_to_write_two(cls):
    methods = [name for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"]
    assert len(methods) <= 6
    assert len(cls.__abstractmethods__) == 2
