"""Configs, dates, functions and objects with `get_state`, as state and as metadata."""

import argparse
import datetime as dt
import json
import types
import zoneinfo
from pathlib import Path

import pydantic
import pytest
from omegaconf import OmegaConf
from torch import nn, optim

import keepstep
from keepstep import Checkpoint
from tests.support.processes import run_python


class Inner(pydantic.BaseModel):
    size: int


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="allow")
    rate: float
    inner: Inner


def of_transformers(**values):
    from transformers import BertConfig

    return BertConfig(**values)


CONFIGS = [
    lambda rate, size: argparse.Namespace(rate=rate, inner=argparse.Namespace(size=size)),
    lambda rate, size: types.SimpleNamespace(rate=rate, inner=types.SimpleNamespace(size=size)),
    lambda rate, size: OmegaConf.create({"rate": rate, "inner": {"size": size}}),
    lambda rate, size: Settings(rate=rate, inner=Inner(size=size)),
    pytest.param(
        lambda rate, size: of_transformers(rate=rate, inner=of_transformers(size=size)),
        marks=pytest.mark.slow,
    ),
]
configs = pytest.mark.parametrize("make", CONFIGS)


def carry(path, old, new):
    ckpt = Checkpoint(it=new)
    ckpt.restore(Checkpoint(it=old).write(path)).assert_consumed()
    return ckpt.it


@configs
def test_a_config_is_restored_in_place_with_its_extra_fields(path, make):
    old, new = make(0.5, 3), make(0.1, 1)
    old.added_by_the_run, new.added_to_the_script = "a", "b"
    assert carry(path, old, new) is new
    assert (new.rate, new.inner.size) == (0.5, 3)
    assert (new.added_by_the_run, new.added_to_the_script) == ("a", "b")


@configs
def test_a_config_is_metadata_or_a_part_of_it(tmp_path, make):
    keepstep.save(tmp_path / "a", {}, metadata=make(0.5, 3))
    keepstep.save(tmp_path / "b", {}, metadata={"config": make(0.5, 3)})
    with (
        keepstep.load_checkpoint(tmp_path / "a") as a,
        keepstep.load_checkpoint(tmp_path / "b") as b,
    ):
        assert a.metadata == b.metadata["config"]
        assert (a.metadata["rate"], a.metadata["inner"]["size"]) == (0.5, 3)


def test_omegaconfs_interpolations_missing_values_and_flags_survive(path):
    old = OmegaConf.create({"a": 2, "b": "${a}", "c": "???", "d": [1, {"e": 2}]})
    new = OmegaConf.create({"a": 1, "b": 0, "c": 0, "d": []}, flags={"readonly": True})
    carry(path, old, new)
    assert OmegaConf.to_container(new) == OmegaConf.to_container(old)
    assert OmegaConf.is_readonly(new)


def test_a_frozen_pydantic_model_is_replaced(path):
    class Frozen(pydantic.BaseModel, frozen=True):
        size: int

    new = Frozen(size=1)
    assert (carry(path, Frozen(size=2), new), new) == (Frozen(size=2), Frozen(size=1))


def test_a_function_in_a_config_stays(path):
    new = argparse.Namespace(command=max, size=1)
    carry(path, argparse.Namespace(command=min, size=2), new)
    assert new == argparse.Namespace(command=max, size=2)


VALUES = [
    dt.date(2020, 2, 29),
    dt.datetime(2021, 3, 4, 5, 6, 7, 8),
    dt.datetime(2021, 3, 4, tzinfo=dt.UTC),
    dt.datetime(2021, 3, 4, tzinfo=dt.timezone(dt.timedelta(hours=-3.5))),
    dt.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")),
    dt.time(1, 2, 3, 4),
    dt.timedelta(-(10**8), 1, 1),
    Path("runs/a"),
]


@pytest.mark.parametrize("value", VALUES, ids=str)
def test_dates_and_paths_are_state_keys_and_metadata(path, value):
    keepstep.save(path, {"it": {value: [value]}}, metadata={"when": value})
    with keepstep.load_checkpoint(path) as reader:
        found = keepstep.load(path, select="it"), reader.metadata["when"]
    assert repr(found) == repr(({value: [value]}, value))


@pytest.mark.slow
def test_the_command_shows_them(path):
    day = dt.date(2020, 2, 29)
    keepstep.save(path, {"day": day}, metadata=argparse.Namespace(day=day, out=Path("a")))
    script = "import runpy; runpy.run_module('keepstep', run_name='__main__')"
    assert repr(day) in run_python(script, "show", path).stdout
    shown = json.loads(run_python(script, "show", path, "--json").stdout)
    assert shown["metadata"] == {"day": "2020-02-29", "out": "a"}


def test_an_object_with_get_state_and_set_state(path):
    class Stream:
        def __init__(self, position):
            self.position = position

        def get_state(self):
            return str(self.position).encode()

        def set_state(self, state):
            self.position = int(state)

    assert carry(path, Stream(7), Stream(0)).position == 7


def test_a_function_in_a_state_dict_is_code_and_the_live_one_stays(path):
    class Decay(optim.lr_scheduler.LRScheduler):
        def __init__(self, curve):
            self.curve, self.curves = curve, {"all": [curve]}
            super().__init__(optim.SGD(nn.Linear(2, 2).parameters()))

        def get_lr(self):
            return [self.curve(self.last_epoch)]

    old, new = Decay(lambda step: 0.5**step), Decay(float)
    old.last_epoch = 4
    carry(path, old, new)
    assert (new.last_epoch, new.curve, new.curves) == (4, float, {"all": [float]})
