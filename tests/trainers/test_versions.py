"""A version that is too old is refused at start-up, and the ranges are the same everywhere."""

import re
import tomllib
from pathlib import Path

import accelerate
import lightning
import pytest
import transformers

import keepstep
from keepstep.integrations.accelerate import checkpoint
from keepstep.integrations.common.overriding import VERSIONS
from tests.support import processes
from tests.trainers.with_lightning import fit
from tests.trainers.with_trainer import build

ROOT = Path(__file__).parents[2]
OLD = {
    "transformers": (transformers, "4.57.6", build),
    "accelerate under Trainer": (accelerate, "1.5.2", build),
    "accelerate": (accelerate, "0.34.2", lambda _: checkpoint(accelerate.Accelerator(cpu=True))),
    "accelerate in a Run": (
        accelerate,
        "1.1.1",
        lambda run: keepstep.Run(run, accelerator=accelerate.Accelerator(cpu=True)),
    ),
    "lightning": (lightning, "2.4.0", fit),
}


@pytest.mark.parametrize("kind", OLD)
def test_an_old_version_is_refused_with_the_range_that_works(kind, run, monkeypatch):
    package, version, start = OLD[kind]
    monkeypatch.setattr(f"{package.__name__}.__version__", version)
    oldest, newest = VERSIONS[package.__name__]
    with pytest.raises(
        keepstep.UnsupportedError, match=f"{version} is too old.*{oldest} to {newest}"
    ):
        start(run)
    assert not run.exists()


def test_the_import_refuses_a_version_whose_modules_differ():
    script = """
import sys, pytest, keepstep, transformers.trainer
sys.modules["transformers"].__version__ = "5.2.0"
with pytest.raises(keepstep.UnsupportedError, match="5.2.0 is too old"):
    import keepstep.integrations.transformers
"""
    processes.run("-c", script)


@pytest.mark.parametrize("extra", ["accelerate", "keras", "lightning", "sb3", "transformers"])
def test_the_range_is_the_one_that_is_admitted_tested_and_documented(extra):
    package = "stable-baselines3" if extra == "sb3" else extra

    def pinned(file):
        return re.search(
            rf"^{package.replace('-', '[-_]')}==(\d+\.\d+)", (ROOT / file).read_text(), re.M
        )[1]

    oldest, newest = VERSIONS[package.replace("-", "_")]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert f"{package}>={oldest}" in extras[extra]
    assert (pinned("constraints-oldest.txt"), pinned("constraints.txt")) == (oldest, newest)
    assert f"| `{package}` | {oldest} to {newest} |" in (ROOT / "docs/trainers.md").read_text()
