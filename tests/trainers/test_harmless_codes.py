"""`harmless=` takes warning codes in the trainer integrations, as it does in a manager."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

import keepstep


def codes_of(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return [one.message.code for one in caught if one.category is keepstep.KeepstepWarning]


@pytest.mark.parametrize(
    ("harmless", "expected"),
    [
        ((), ["untracked-data"]),
        (["shared-rng"], ["untracked-data"]),
        (["untracked-data"], []),
        ("fit/data", []),
    ],
)
def test_keras_callback(tmp_path, harmless, expected):
    keras = pytest.importorskip("keras")
    from keepstep.integrations.keras import CheckpointManagerCallback

    def fit(epochs):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        callback = CheckpointManagerCallback(model, tmp_path, harmless=harmless)
        batches = ((np.ones((2, 3)), np.ones((2, 1))) for _ in range(100))  # It starts over.
        options = {"steps_per_epoch": 2, "shuffle": False, "verbose": 0}
        model.fit(batches, epochs=epochs, callbacks=[callback], **options)

    assert codes_of(lambda: fit(1)) == []
    assert codes_of(lambda: fit(2)) == expected


def lightning_fit(folder, steps, callbacks, batch_size=2, ckpt_path=None):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
    from torch import manual_seed
    from torch.utils.data import DataLoader

    from keepstep.integrations.lightning import KeepstepIO

    saves = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, every_n_train_steps=1, save_last=True, save_top_k=-1
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=[KeepstepIO()],
        callbacks=[*callbacks, saves],
        max_steps=steps,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    manual_seed(0)  # Each start must draw the same data.
    trainer.fit(BoringModel(), DataLoader(RandomDataset(32, 32), batch_size), ckpt_path=ckpt_path)


@pytest.mark.parametrize("is_harmless", [False, True])
@pytest.mark.parametrize(
    "code",
    [
        pytest.param("state-not-saved", id="from the callback"),
        pytest.param("damaged-checkpoint", id="from the plugin"),
        pytest.param("data-position", id="from the loader"),
    ],
)
def test_exact_resume(tmp_path, code, is_harmless):
    pytest.importorskip("lightning")
    from keepstep.integrations.lightning import ExactResume

    first = [] if code == "state-not-saved" else [ExactResume()]
    assert codes_of(lambda: lightning_fit(tmp_path, 2, first)) == []
    last = tmp_path / "last.ckpt"
    if code == "damaged-checkpoint":
        largest = max(last.iterdir(), key=lambda file: file.stat().st_size)
        largest.write_bytes(largest.read_bytes()[:10])
    callback = ExactResume(harmless=[code if is_harmless else "shared-rng"])
    batch_size = 4 if code == "data-position" else 2
    found = codes_of(lambda: lightning_fit(tmp_path, 3, [callback], batch_size, last))
    assert set(found) == (set() if is_harmless else {code})


@pytest.mark.slow
def test_a_loader_imports_little_of_the_integration():
    pytest.importorskip("pytorch_lightning")
    script = """
import sys, keepstep, pytorch_lightning
assert list(keepstep.ResumableLoader("ab")) == ["a", "b"]
assert "keepstep.integrations.lightning.private" in sys.modules
assert not {"lightning", "keepstep.run.manager"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
