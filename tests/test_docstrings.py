"""Every public name has an example in its docstring, and each example prints what it shows."""

import doctest
import importlib
import inspect
import warnings

import numpy as np
import pytest
import torch

import keepstep
from tests.support.processes import TENSORFLOW, run_python
from tests.test_public_api import MODULES

# These import a trainer or Keras, and trainers keep state for the whole process.
APART = (".migrate", ".optim.jax", *(name for name in MODULES if name.startswith(".integrations")))


def public_objects(suffix):
    module = importlib.import_module(f"keepstep{suffix}")
    objects = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in objects.items() if not inspect.ismodule(value)}


def examples_of(name, value):
    given = {"keepstep": keepstep, "np": np, "torch": torch, "__name__": "example"}
    module = inspect.getmodule(value)
    tests = [t for t in doctest.DocTestFinder().find(value, name, module, given) if t.examples]
    assert name in [test.name for test in tests], f"{name} has no example"
    return tests


def check(suffix, folder):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", keepstep.KeepstepWarning)
        runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
        for name, value in public_objects(suffix).items():
            for test in examples_of(name, value):
                (folder / test.name).mkdir()
                patch.chdir(folder / test.name)
                runner.run(test, out=report.append)
    assert not report, "".join(report)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [name for name in MODULES if name not in APART])
def test_the_examples_run(suffix, tmp_path):
    check(suffix, tmp_path)


@pytest.mark.slow
def test_the_examples_that_need_a_process_of_their_own_run(tmp_path):
    script = f"""
        from pathlib import Path
        from tests.test_docstrings import APART, check
        for suffix in APART:
            check(suffix, Path({str(tmp_path)!r}))
    """
    run_python(script, preload=TENSORFLOW)
