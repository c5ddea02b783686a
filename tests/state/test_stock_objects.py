"""The frameworks' own layers, optimizers and schedulers draw no warning while they train."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import utils
from torch.optim import lr_scheduler as lrs

from keepstep import Checkpoint, CheckpointManager, RandomState
from tests.support.models import Net, train
from tests.support.warns import warns


def quiet_run(folder, build, step):
    """Train, save and resume. Any warning fails the test."""
    for first in (0, 4):
        ckpt = build()
        manager = CheckpointManager(ckpt, folder)
        assert bool(manager.restore_or_initialize()) == bool(first)
        for number in range(first, first + 4):
            step(ckpt, number)
            manager.save(number)
    return ckpt


def with_adam(model):
    params = [*model.parameters()] or [nn.Parameter(torch.zeros(1))]
    return Checkpoint(model=model, optimizer=optim.Adam(params))


def learn(ckpt, loss):
    ckpt.optimizer.zero_grad()
    if loss.requires_grad:
        loss.backward()
    ckpt.optimizer.step()


def pruned():
    from torch.nn.utils import prune

    return prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


LAYERS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.ConvTranspose1d(4, 4, 1)),
    "norms": lambda: nn.Sequential(
        nn.BatchNorm1d(4, momentum=None),
        nn.InstanceNorm1d(4, track_running_stats=True),
        nn.GroupNorm(2, 4),
        nn.LayerNorm(4),
        nn.RMSNorm(4),
    ),
    "activations": lambda: nn.Sequential(nn.PReLU(), nn.RReLU(), nn.Dropout(), nn.MaxPool1d(2)),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyConv1d(2, 1)),
    "LSTM": lambda: nn.LSTM(4, 4, 2, bidirectional=True),
    "GRU": lambda: nn.GRU(4, 4),
    "transformer": encoder,
    "spectral_norm": lambda: utils.spectral_norm(nn.Linear(4, 4)),
    "weight_norm": lambda: utils.weight_norm(nn.Linear(4, 4)),
    "parametrized": lambda: utils.parametrizations.spectral_norm(
        utils.parametrizations.weight_norm(nn.Linear(4, 4))
    ),
    "orthogonal": lambda: utils.parametrizations.orthogonal(nn.Linear(4, 4)),
    "pruned": pruned,
    "DataParallel": lambda: nn.DataParallel(nn.Linear(4, 4)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_pytorch_layers(run, make):
    def step(ckpt, number):
        output = ckpt.model.train(number % 3 != 2)(torch.randn(3, 4, 4))
        learn(ckpt, (output[0] if isinstance(output, tuple) else output).square().mean())

    quiet_run(run, lambda: with_adam(make()), step)


OPTIMIZERS = [
    cls
    for cls in vars(optim).values()
    if inspect.isclass(cls) and cls not in (optim.Optimizer, optim.SparseAdam)
]


@pytest.mark.parametrize("cls", OPTIMIZERS, ids=lambda cls: cls.__name__)
def test_pytorch_optimizers(run, cls):
    def build():
        model = Net()
        return Checkpoint(model=model, optimizer=cls([model.a.weight, model.b.weight], lr=0.01))

    quiet_run(run, build, lambda ckpt, number: train(ckpt.model, ckpt.optimizer, 1, number))


SCHEDULERS = {
    lrs.LambdaLR: lambda _: [lambda step: 0.9**step],
    lrs.MultiplicativeLR: lambda _: [lambda step: 0.9],
    lrs.StepLR: lambda _: [2],
    lrs.MultiStepLR: lambda _: [[2, 5]],
    lrs.ConstantLR: lambda _: [],
    lrs.LinearLR: lambda _: [],
    lrs.ExponentialLR: lambda _: [0.9],
    lrs.PolynomialLR: lambda _: [],
    lrs.CosineAnnealingLR: lambda _: [10],
    lrs.CosineAnnealingWarmRestarts: lambda _: [2, 2],
    lrs.CyclicLR: lambda _: [0.01, 0.1, 2],
    lrs.OneCycleLR: lambda _: [0.1, 20],
    lrs.ReduceLROnPlateau: lambda _: ["min", 0.5, 1],
    lrs.SequentialLR: lambda o: [[lrs.LinearLR(o), lrs.CosineAnnealingLR(o, 10)], [2]],
    optim.swa_utils.SWALR: lambda _: [0.05],
    lrs.ChainedScheduler: None,
}


def test_no_scheduler_is_left_out():
    stock = {getattr(lrs, name) for name in lrs.__all__} - {lrs.LRScheduler}
    assert stock <= set(SCHEDULERS)


@pytest.mark.parametrize("cls", SCHEDULERS, ids=lambda cls: cls.__name__)
def test_pytorch_schedulers(run, cls):
    def build():
        ckpt = with_adam(Net())
        optimizer = ckpt.optimizer
        if cls is lrs.ChainedScheduler:
            ckpt.schedule = cls([lrs.LinearLR(optimizer), lrs.StepLR(optimizer, 2)])
        else:
            ckpt.schedule = cls(optimizer, *SCHEDULERS[cls](optimizer))
        return ckpt

    def step(ckpt, number):
        train(ckpt.model, ckpt.optimizer, 1, number)
        ckpt.schedule.step(*([1.0] if cls is lrs.ReduceLROnPlateau else []))

    quiet_run(run, build, step)


def test_a_scaler_and_an_averaged_model(run):
    def build():
        ckpt = with_adam(Net())
        ckpt.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        ckpt.average = optim.swa_utils.AveragedModel(ckpt.model)
        return ckpt

    def step(ckpt, number):
        ckpt.optimizer.zero_grad()
        loss = ckpt.model(torch.ones(4)).sum() * (torch.inf if number == 2 else 1)
        ckpt.scaler.scale(loss).backward()
        ckpt.scaler.step(ckpt.optimizer)
        ckpt.scaler.update()
        ckpt.average.update_parameters(ckpt.model)

    quiet_run(run, build, step)


SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TRANSFORMERS = {
    "GPT2LMHeadModel": {"n_embd": 8, "n_layer": 2, "n_head": 2},
    "LlamaForCausalLM": SMALL | {"intermediate_size": 8},
    "T5ForConditionalGeneration": {"d_model": 8, "d_ff": 8, "decoder_start_token_id": 0},
    "BertForMaskedLM": SMALL | {"intermediate_size": 8},
    "ViTForImageClassification": SMALL | {"intermediate_size": 8, "image_size": 32},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_models(run, name):
    import transformers

    cls = getattr(transformers, name)

    def build():
        ckpt = with_adam(cls(cls.config_class(vocab_size=16, **TRANSFORMERS[name])))
        ckpt.schedule = transformers.get_cosine_schedule_with_warmup(ckpt.optimizer, 2, 10)
        return ckpt

    def step(ckpt, number):
        tokens = torch.randint(16, (2, 4 + number))
        is_image = name.startswith("ViT")
        inputs, labels = (torch.rand(2, 3, 32, 32), tokens[:, 0] % 2) if is_image else [tokens] * 2
        learn(ckpt, ckpt.model.train(number % 3 != 2)(inputs, labels=labels).loss)
        ckpt.schedule.step()

    quiet_run(run, build, step)


def keras_model(keras):
    layers = keras.layers
    inputs = keras.Input((4, 4))
    x = layers.BatchNormalization()(layers.Conv1D(4, 1)(layers.GaussianNoise(0.1)(inputs)))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x))
    x = layers.Bidirectional(layers.LSTM(2, dropout=0.1))(layers.Dropout(0.1)(x))
    model = keras.Model(inputs, layers.Dense(1)(x))
    model.compile("adam", "mse", metrics=["mae"])
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_keras_layers(run):
    import keras

    def step(ckpt, number):
        data = np.ones((2 + number % 2, 4, 4), np.float32), np.ones((2 + number % 2, 1))
        ckpt.model.fit(*data, verbose=0, validation_data=data)

    quiet_run(run, lambda: Checkpoint(model=keras_model(keras), rng=RandomState()), step)


def nnx_state():
    import optax
    from flax import nnx

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(4, 4, 1, rngs=rngs),
        nnx.BatchNorm(4, rngs=rngs),
        nnx.Dropout(0.1, rngs=rngs),
        nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs),
        nnx.LayerNorm(4, rngs=rngs),
        nnx.Linear(4, 1, rngs=rngs),
    )
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    return Checkpoint(model=model, optimizer=optimizer, mean=nnx.metrics.Average())


@pytest.mark.slow
def test_nnx_modules(run):
    from flax import nnx

    def step(ckpt, number):
        ckpt.model.eval() if number % 3 == 2 else ckpt.model.train()
        loss, grads = nnx.value_and_grad(lambda model: model(np.ones((2, 3, 4))).sum())(ckpt.model)
        ckpt.optimizer.update(ckpt.model, grads)
        ckpt.mean.update(values=loss)

    quiet_run(run, nnx_state, step)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["keras", "nnx"])
def test_a_counter_that_is_added_to_such_a_layer_is_told_of(run, framework):
    import keras

    ckpt = nnx_state() if framework == "nnx" else Checkpoint(model=keras_model(keras))
    manager = CheckpointManager(ckpt, run)
    ckpt.model.layers[1].calls = 1
    manager.save(1)
    ckpt.model.layers[1].calls = 2
    with warns("untracked-state", "model/", "/calls"):
        manager.save(2)
