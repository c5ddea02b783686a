"""In every trainer and in a `Run`, an epoch's start hooks take effect once after a resume."""

import contextlib
import random
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import keepstep
from keepstep.integrations.keras import CheckpointManagerCallback
from keepstep.integrations.lightning import ExactResume, KeepstepIO
from keepstep.integrations.transformers import KeepstepTrainer
from tests.support.compare import assert_same
from tests.support.warns import warns
from tests.trainers.with_lightning import QUIET
from tests.trainers.with_trainer import KilledError, arguments

X = np.random.default_rng(0).normal(size=(6, 3)).astype("float32")
EPOCHS, STEPS = 3, 3


class Scaled:
    """The unsaved object that the hooks change."""

    scale = 1.0

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] * np.float32(self.scale)


class Hook:
    """`begin` gets the epoch, the step, the data, and functions for the weights and the rate."""

    def __init__(self):
        self.count, self.history, self.rng = 0, [], random.Random(0)

    def state_dict(self):
        return {"count": self.count, "history": self.history, "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        self.count, self.history = state["count"], state["history"]
        self.rng.setstate(tuple(tuple(one) if type(one) is list else one for one in state["rng"]))

    def begin(self, at):
        self.effect(at)

    def end_step(self):
        self.count += 1


def halves_rate(self, at):
    at.set_rate(at.rate() / 2)


def sets_curriculum(self, at):
    at.data.scale = 1 + at.epoch


def reads_counters(self, at):
    at.data.scale = 1 + at.step() / 4 + self.count / 8 + at.rate()


def advances_and_sets(self, at):
    self.count += 1
    self.history.append(self.count)
    at.set_rate(at.rate() / 2)
    at.data.scale = self.count / 4 + len(self.history) + at.rate()


def draws(self, at):
    at.data.scale = 1 + random.random() + self.rng.random()


def shrinks_weights(self, at):
    at.scale_weights(0.5 + random.random() / 4)


def toggles_freezing(self, at):
    at.toggle()


def does_it_all(self, at):
    for effect in (advances_and_sets, shrinks_weights):
        effect(self, at)
    at.data.scale += at.epoch + at.step() / 4 + self.rng.random()


EFFECTS = [
    halves_rate,
    sets_curriculum,
    reads_counters,
    advances_and_sets,
    draws,
    shrinks_weights,
    does_it_all,
]


def torch_view(model, optimizer, **rest):
    *_, bias = model.parameters()
    return SimpleNamespace(
        rate=lambda: optimizer.param_groups[0]["lr"],
        set_rate=lambda rate: optimizer.param_groups[0].update(lr=rate),
        scale_weights=lambda factor: next(model.parameters()).data.mul_(factor),
        toggle=lambda: bias.requires_grad_(not bias.requires_grad),
        **rest,
    )


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def forward(self, x):
        return {"loss": (self.layer(x) - 1).square().mean()}


def optimizer_of(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def with_run(folder, cls, kill, every):
    model, hook, data = Net(), cls(), Scaled()
    optimizer, scheduler = optimizer_of(model)
    saves = {"when": keepstep.policies.EverySteps(every), "blocking": True}
    tracked = {"hook": hook} if hasattr(hook, "state_dict") else {}
    run = keepstep.Run(
        folder,
        checkpointing=saves,
        model=model,
        optimizer=optimizer,
        scheduler=scheduler,
        **tracked,
    )
    for epoch in run.epochs(EPOCHS):
        hook.begin(torch_view(model, optimizer, epoch=epoch, step=lambda: run.step, data=data))
        for batch in run.batches(DataLoader(data, 2)):
            if run.step == kill:
                raise KilledError
            model(batch)["loss"].backward()
            optimizer.step(), optimizer.zero_grad(), scheduler.step(), hook.end_step()
    return model.state_dict(), hook.count, hook.history


def with_trainer(folder, cls, kill, every):
    class Callback(cls, transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, **_):
            at = {"epoch": state.epoch, "step": lambda: state.global_step, "data": data}
            self.begin(torch_view(model, optimizers[0], **at))

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == kill:
                raise KilledError

        def on_step_end(self, *_, **__):
            self.end_step()

    model, hook, data = Net(), Callback(), Scaled()
    optimizers = optimizer_of(model)
    args = arguments(
        folder, num_train_epochs=EPOCHS, gradient_accumulation_steps=1, save_steps=every
    )
    trainer = KeepstepTrainer(
        model,
        args,
        lambda rows: {"x": torch.tensor(np.stack(rows))},
        data,
        callbacks=[hook],
        optimizers=optimizers,
    )
    trainer.train(resume_from_checkpoint=True)
    return model.state_dict(), hook.count, hook.history


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(batch)["loss"]

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_of(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def lightning_trainer(folder, kill, every, *callbacks):
    def stop(trainer, *_):
        if trainer.global_step == kill:
            raise KilledError

    stock = lightning.pytorch.callbacks
    saves = stock.ModelCheckpoint(folder, every_n_train_steps=every, save_last=True)
    return lightning.Trainer(
        plugins=[KeepstepIO()],
        callbacks=[
            ExactResume(),
            saves,
            stock.LambdaCallback(on_train_batch_start=stop),
            *callbacks,
        ],
        max_epochs=EPOCHS,
        accelerator="cpu",
        **QUIET,
    )


def lightning_view(trainer, data):
    at = {"epoch": trainer.current_epoch, "step": lambda: trainer.global_step, "data": data}
    return torch_view(trainer.lightning_module, trainer.optimizers[0], **at)


def with_lightning(folder, cls, kill, every):
    class Callback(cls, lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            self.begin(lightning_view(trainer, data))

        def on_train_batch_end(self, *_):
            self.end_step()

    model, hook, data = Module(), Callback(), Scaled()
    lightning_trainer(folder, kill, every, hook).fit(model, DataLoader(data, 2), ckpt_path="last")
    return model.state_dict(), hook.count, hook.history


def with_lightning_module(folder, cls, kill, every):
    """The module saves the hook's state. Its data is a stream, which Lightning reads ahead."""

    class Stream(torch.utils.data.IterableDataset):
        def __init__(self):
            self.data = data

        def __iter__(self):
            return (self.data[index] for index in range(len(data)))

    class Hooked(Module):
        def on_train_epoch_start(self):
            self.hook.begin(lightning_view(self.trainer, data))

        def on_train_batch_end(self, *_):
            self.hook.end_step()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["hook"] = self.hook.state_dict()

        def on_load_checkpoint(self, checkpoint):
            self.hook.load_state_dict(checkpoint["hook"])

    model, data = Hooked(), Scaled()
    model.hook = cls()
    lightning_trainer(folder, kill, every).fit(model, DataLoader(Stream(), 2), ckpt_path="last")
    return model.state_dict(), model.hook.count, model.hook.history


def keras_view(model, **rest):
    optimizer, kernel = model.optimizer, model.weights[0]
    return SimpleNamespace(
        step=lambda: int(optimizer.iterations),
        rate=lambda: float(optimizer.learning_rate),
        set_rate=optimizer.learning_rate.assign,
        scale_weights=lambda factor: kernel.assign(kernel * factor),
        **rest,
    )


def with_keras(folder, cls, kill, every):
    import keras

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return STEPS

        def __getitem__(self, index):
            return X[2 * index : 2 * index + 2], np.ones((2, 1), "float32")

    class Scaling(keras.layers.Dense):
        def call(self, x):
            return super().call(x * data.scale)

    class Callback(cls, keras.callbacks.Callback):
        def __init__(self):
            cls.__init__(self), keras.callbacks.Callback.__init__(self)

        def on_epoch_begin(self, epoch, logs=None):
            self.begin(keras_view(self.model, epoch=epoch, data=data))

        def on_train_batch_begin(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == kill:
                raise KilledError

        def on_train_batch_end(self, batch, logs=None):
            self.end_step()

    hook, data = Callback(), Scaled()
    model = keras.Sequential([keras.Input((3,)), Scaling(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
    when = {"every_n_batches": 1, "period": EPOCHS} if every == 1 else {}
    saves = CheckpointManagerCallback(model, folder, **when)
    model.fit(Batches(), epochs=EPOCHS, shuffle=False, callbacks=[saves, hook], verbose=0)
    return model.get_weights(), hook.count, hook.history


TRAINERS = [with_run, with_trainer, with_lightning, with_lightning_module, with_keras]


def outcome(train, folder, cls, kills=(), every=1):
    for start, kill in enumerate((*kills, None)):
        transformers.set_seed(start)
        with pytest.raises(KilledError) if kill is not None else contextlib.nullcontext():
            ended = train(folder, cls, kill, every)
    return ended


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize("train", TRAINERS)
def test_a_hook_takes_effect_once(train, effect, run):
    cls = type("Hook", (Hook,), {"effect": effect})
    unbroken = outcome(train, run / "unbroken", cls)
    # In the first epoch, twice in one epoch, and at an epoch's last step.
    for number, kills in enumerate([(1,), (4, 5), (6,)]):
        assert_same(outcome(train, run / str(number), cls, kills), unbroken)


@pytest.mark.parametrize("train", [with_run, with_trainer, with_lightning])
def test_a_hook_that_freezes_and_unfreezes_takes_effect_once(train, run):
    test_a_hook_takes_effect_once(train, toggles_freezing, run)


@pytest.mark.parametrize("train", [with_trainer, with_lightning, with_keras])
def test_a_hook_takes_effect_once_after_a_save_at_each_epochs_end(train, run):
    cls = type("Hook", (Hook,), {"effect": does_it_all})
    unbroken = outcome(train, run / "unbroken", cls, every=STEPS)
    assert_same(outcome(train, run / "broken", cls, (4, 8), every=STEPS), unbroken)


class Forgetful:
    """Its count changes the training, and is not saved."""

    def __init__(self):
        self.count, self.history = 0, []

    def begin(self, at):
        at.data.scale = 1 + self.count

    def end_step(self):
        self.count += 1


class SavesOther(Forgetful):
    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]


class Mended(Forgetful):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Averaging(Forgetful):
    """It changes nothing, but holds an array."""

    average = None

    def begin(self, at):
        pass

    def end_step(self):
        self.average = X if self.average is None else self.average * 0.9


class Logging:
    __init__ = Forgetful.__init__

    def begin(self, at):
        self.began = self.count

    def end_step(self):
        self.count += 1
        self.history.append(self.count - self.began)


@pytest.mark.parametrize("train", [with_trainer, with_lightning, with_keras])
def test_state_that_a_callback_does_not_save_is_reported(train, run):
    for cls, name in [(Forgetful, "count"), (SavesOther, "count"), (Averaging, "average")]:
        with warns("untracked-state", "state_dict", paths=[f"Callback/{name}"]):
            outcome(train, run / cls.__name__, cls)
    assert_same(outcome(train, run / "b", Mended, (4,)), outcome(train, run / "a", Mended))


@pytest.mark.parametrize("train", [with_trainer, with_lightning, with_keras])
def test_a_callback_that_only_logs_is_not_reported(train, run):
    unbroken = outcome(train, run / "a", Logging)[0]
    assert_same(outcome(train, run / "b", Logging, (4,))[0], unbroken)


def test_a_buffer_that_a_hook_advances_is_rewound(run):
    def train(folder, _, kill, every):
        class Leveled(Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("level", torch.ones(2))

            def on_train_epoch_start(self):
                data.scale = self.level.mul_(1.5).sum().item()

        model, data = Leveled(), Scaled()
        lightning_trainer(folder, kill, every).fit(model, DataLoader(data, 2), ckpt_path="last")
        return model.state_dict()

    assert_same(outcome(train, run / "b", None, (4, 5)), outcome(train, run / "a", None))
