"""Programs depend on the names that the manual shows. Add to `public_api.txt`, and remove none."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest

from tests.support.processes import ROOT, run_python

MODULES = (
    "",
    ".policies",
    ".testing",
    ".migrate",
    ".optim",
    ".optim.jax",
    ".optim.tensorflow",
    ".integrations.keras",
    ".integrations.lightning",
    ".integrations.accelerate",
    ".integrations.sb3",
    ".integrations.transformers",
)


def signature(function):
    """The arguments with their kinds and defaults, and without annotations."""
    if inspect.isclass(function) and inspect.isfunction(function.__init__):
        function = function.__init__  # Which a `__new__` that takes anything would hide.
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception that takes what the built-in one does.
        return ""
    return str(
        inspect.Signature(
            [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        )
    )


# The adapter classes have more members, for keepstep's own adapters.
ADAPTER_METHODS = {"children", "update", "get_state", "set_state", "create"}


@functools.cache
def words_in_the_manual():
    pages = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/architecture.md"}
    return set(re.findall(r"\w+", " ".join(page.read_text() for page in pages)))


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("keepstep")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    shown = ADAPTER_METHODS if cls.__name__.endswith("Adapter") else words_in_the_manual()
    for name in sorted(names & shown):
        member = getattr(cls, name)
        yield name + (signature(member) if inspect.isfunction(member) else "")


def public_api():
    for suffix in MODULES:
        module = importlib.import_module(f"keepstep{suffix}")
        for name in module.__all__:
            value, path = getattr(module, name), f"keepstep{suffix}.{name}"
            yield path + (signature(value) if callable(value) else "")
            if inspect.isclass(value):
                yield from (f"{path}.{member}" for member in members(value))


@pytest.mark.slow
def test_the_public_names_and_their_arguments_are_as_pinned():
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_using_keepstep_imports_no_framework_and_no_extra():
    script = """
        import sys, keepstep
        assert "numpy" not in sys.modules
        assert all(getattr(keepstep, name) for name in keepstep.__all__)
        print(*sys.modules)
    """
    heavy = {
        "torch",
        "jax",
        "keras",
        "tensorflow",
        "ml_dtypes",
        "obstore",
        "google",
        "rich",
        "typer",
    }
    assert heavy.isdisjoint(run_python(script).stdout.split())
