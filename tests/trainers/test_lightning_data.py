"""A fit gets the batches of an unbroken one, however Lightning combines and reloads its loaders."""

import lightning
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from tests.trainers.cases.with_lightning import Combining, combined, reloading
from tests.trainers.with_lightning import (
    EPOCH_END,
    Estimating,
    Net,
    Samples,
    SavingEachBatch,
    assert_resumes_from_each_save,
    fit,
    loaders,
    seen_batches,
)

EVERYWHERE = {"callbacks": lambda: [SavingEachBatch()], "saves": EPOCH_END}
MODES = ["max_size", "max_size_cycle", "min_size"]


class Counting(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(torch.arange(float(self.count))[:, None].expand(-1, 4))


@pytest.mark.parametrize("with_stream", [False, True], ids=["sized", "stream"])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_resumes_from_each_save(mode, with_stream, run):
    assert_resumes_from_each_save(
        run, **combined(mode, with_stream=with_stream) | {"max_epochs": 2} | EVERYWHERE
    )


@pytest.mark.parametrize("lengths", [(2, 5), (5, 2), (3, 3)], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_streams_give_lightnings_own_batches_and_resume(mode, lengths, run):
    def data():
        streams = [DataLoader(Counting(count), 1) for count in lengths]
        return CombinedLoader(dict(zip(("a", "bb"), streams, strict=True)), mode), loaders()[1]

    assert seen_batches(Combining, data, with_keepstep=True) == seen_batches(Combining, data)
    assert_resumes_from_each_save(run, module=Combining, data=data, **EVERYWHERE)


@pytest.mark.parametrize("epochs", [0, 1, 2])
def test_a_resumed_fit_builds_the_loaders_of_the_right_epoch(epochs, run):
    assert_resumes_from_each_save(
        run, **reloading(epochs), max_epochs=4, saves={"every_n_train_steps": 2}
    )
    assert_resumes_from_each_save(run / "ends", **reloading(epochs), max_epochs=4, saves=EPOCH_END)


@pytest.mark.parametrize("module", [Net, Estimating])
def test_a_data_module_that_counts_its_loads_counts_each_once(module, run):
    class Stages(lightning.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.stage = 0

        def train_dataloader(self):
            self.stage += 1
            return DataLoader(Samples(4 + 2 * self.stage), 2)

        def val_dataloader(self):
            return loaders()[1]

        def state_dict(self):
            return {"stage": self.stage}

        def load_state_dict(self, state):
            self.stage = state["stage"]

    every = {"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3}
    assert_resumes_from_each_save(run, module=module, data=lambda: [Stages()], **every)


def test_a_step_that_fetches_two_batches_resumes(run):
    class Fetching(Net):
        def training_step(self, dataloader_iter):
            return sum(self.loss(next(dataloader_iter)[0]) for _ in range(2))

    def data():
        return DataLoader(Samples(12), 2, shuffle=True), loaders()[1]

    with pytest.warns(UserWarning, match="dataloader_iter"):
        assert_resumes_from_each_save(run, module=Fetching, data=data, accumulate_grad_batches=1)


def test_loaders_of_one_length_are_shuffled_differently_in_each_epoch():
    class Both(Combining):
        def train_dataloader(self):
            rows = torch.arange(20.0)[:, None].expand(-1, 4)
            return {name: DataLoader(rows, 20, shuffle=True) for name in ("a", "b")}

        def val_dataloader(self):
            return loaders()[1]

    seen = seen_batches(Both, tuple, with_keepstep=True, reload_dataloaders_every_n_epochs=1)
    assert len({str(order) for batch in seen for order in batch.values()}) == 4


def test_a_generator_loses_no_batch_to_a_reload(run):
    class Generating(Net):
        def train_dataloader(self):
            return (row[None] for row in Counting(3))

        def val_dataloader(self):
            return loaders()[1]

    options = {"reload_dataloaders_every_n_epochs": 1, "accumulate_grad_batches": 1}
    assert fit(run, module=Generating, data=tuple, **options)[2] == 6
