"""Runs that real Keras began are finished in PyTorch, and compared with Keras's own ending."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from torch import nn

import keepstep
from keepstep import optim
from keepstep.migrate import to_torch
from tests.support.compare import assert_same
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(8, 3)).astype("float32"), RNG.normal(size=(8, 2)).astype("float32")
IMAGES, TOKENS = RNG.normal(size=(8, 6, 5, 3)).astype("float32"), RNG.integers(0, 9, (8, 4))
legacy, v1 = tf_keras.optimizers.legacy, tf.compat.v1.train


def train_keras(model, optimizer, steps, x=X):
    for _ in range(steps):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - Y) ** 2)
        weights = model.trainable_variables
        optimizer.apply_gradients(list(zip(tape.gradient(loss, weights), weights, strict=True)))
    return model(x).numpy()


def train_torch(model, optimizer, steps, x=X):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.tensor(x)) - torch.tensor(Y)).square().mean().backward()
        optimizer.step()
    return model.eval()(torch.tensor(x)).detach().numpy()


def mlp(library):
    library.utils.set_random_seed(0)
    dense = library.layers.Dense
    return library.Sequential([dense(3, "tanh"), dense(3, "tanh"), dense(2)])


def torch_mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))


def by_tensorflow(path, **objects):
    return tf.train.Checkpoint(**objects).write(str(path))


def by_keepstep(path, **objects):
    return keepstep.Checkpoint(**objects).write(path)


# The live optimizer is given only what no checkpoint holds.
OPTIMIZERS = {
    "legacy adam": (
        tf_keras,
        lambda: legacy.Adam(0.02, 0.8, 0.9, amsgrad=True, decay=0.1),
        optim.Adam,
        {},
    ),
    "legacy sgd": (tf_keras, lambda: legacy.SGD(0.1, momentum=0.8), optim.SGD, {}),
    "legacy plain sgd": (tf_keras, lambda: legacy.SGD(0.1, decay=0.5), optim.SGD, {}),
    "legacy rmsprop": (
        tf_keras,
        lambda: legacy.RMSprop(0.01, 0.8, 0.5, centered=True),
        optim.RMSprop,
        {},
    ),
    "keras 2 adam": (tf_keras, lambda: tf_keras.optimizers.Adam(0.02), optim.Adam, {}),
    "keras 2 plain sgd": (tf_keras, lambda: tf_keras.optimizers.SGD(0.1), optim.SGD, {}),
    "keras 3 adam": (keras, lambda: keras.optimizers.Adam(0.02, amsgrad=True), optim.Adam, {}),
    "keras 3 rmsprop": (
        keras,
        lambda: keras.optimizers.RMSprop(0.02, epsilon=0.01),
        optim.RMSprop,
        {"epsilon": 0.01},
    ),
    "tf1 adam": (
        tf_keras,
        lambda: v1.AdamOptimizer(0.02),
        optim.Adam,
        {"lr": 0.02, "epsilon": 1e-8},
    ),
    "tf1 momentum": (
        tf_keras,
        lambda: v1.MomentumOptimizer(0.1, 0.8),
        optim.SGD,
        {"lr": 0.1, "momentum": 0.8},
    ),
    "into torch's adam": (
        tf_keras,
        lambda: legacy.Adam(0.02, 0.8, epsilon=1e-12),
        torch.optim.Adam,
        {"eps": 1e-12},
    ),
    "into torch's sgd": (
        keras,
        lambda: keras.optimizers.SGD(0.1, 0.8),
        torch.optim.SGD,
        {"momentum": 0.8},
    ),
    "into torch's rmsprop": (
        tf_keras,
        lambda: legacy.RMSprop(0.01, 0.8, 0.5, 1e-18),
        torch.optim.RMSprop,
        {"eps": 1e-18},
    ),
}


@pytest.mark.parametrize("case", OPTIMIZERS)
def test_training_continues_as_it_would_have_in_keras(case, tmp_path):
    library, make, cls, settings = OPTIMIZERS[case]
    theirs, their_optimizer = mlp(library), make()
    train_keras(theirs, their_optimizer, 3)
    objects = {"model": theirs, "optimizer": their_optimizer}
    paths = by_tensorflow(tmp_path / "a", **objects), by_keepstep(tmp_path / "b", **objects)
    expected = train_keras(theirs, their_optimizer, 4)
    for path in paths:
        model = torch_mlp()
        optimizer = cls(model.parameters(), **settings)
        report = to_torch(path, model, optimizer)
        assert [(pair.live, pair.by) for pair in report.pairs] == [
            ("0", "order"),
            ("2", "order"),
            ("4", "shape"),
        ]
        assert report.step == (0 if case == "tf1 momentum" else 3)
        assert len(report.unused) == (6 if case == "keras 2 plain sgd" else 0)
        np.testing.assert_allclose(train_torch(model, optimizer, 4), expected, atol=2e-6)


def test_a_compiled_models_config_gives_the_settings_that_no_variable_holds(path):
    theirs, model = mlp(keras), torch_mlp()
    theirs.compile(keras.optimizers.Adam(0.02, 0.7, 0.8, 0.01, clipvalue=99.0), "mse")
    train_keras(theirs, theirs.optimizer, 2)
    report = to_torch(by_keepstep(path, model=theirs), model, optimizer := optim.Adam())
    assert (report.not_held, report.unused) == ({}, ["model/optimizer: clipvalue=99.0"])
    expected = train_keras(theirs, theirs.optimizer, 3)
    np.testing.assert_allclose(train_torch(model, optimizer, 3), expected, atol=1e-6)


def test_the_report_says_what_was_paired_and_what_the_checkpoint_does_not_hold(path):
    theirs = tf_keras.Sequential([tf_keras.layers.Dense(2), tf_keras.layers.BatchNormalization()])
    schedule = tf_keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    train_keras(theirs, adam := legacy.Adam(schedule), 1)
    by_tensorflow(path, model=theirs, optimizer=adam, epoch=tf.Variable(3))
    model, rate = (
        nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)),
        optim.ExponentialDecay(0.1, 1, 0.5),
    )
    assert str(to_torch(path, model, optim.Adam(learning_rate=rate))).splitlines() == [
        f"From {path}:",
        "  0 <- model/layer_with_weights-0 (dense, by shape)",
        "  1 <- model/layer_with_weights-1 (batch normalisation, by shape)",
        "  optimizer: step 1, 8 slots, amsgrad=False, beta_1=0.9, beta_2=0.999, variant='legacy'",
        "Not in the checkpoint, and left as they were:",
        "  1.eps: it is 1e-05, where Keras's default is 0.001",
        "  1.momentum: it is 0.1, where Keras's default of 0.99 means 0.01",
        f"  optimizer.learning_rate: it is {rate!r}",
        "  optimizer.epsilon: it is 1e-07",
        "Saved, and not used:",
        "  epoch",
    ]


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "keras 2"])
def test_convolutions_norms_and_a_flattened_map_get_pytorchs_layouts(library, path):
    library.utils.set_random_seed(0)
    layers = library.layers
    theirs = library.Sequential(
        [
            *(layers.Conv2D(4, (3, 2), use_bias=False), layers.BatchNormalization()),
            *(
                layers.Activation("tanh"),
                layers.DepthwiseConv2D(2, depth_multiplier=2, use_bias=False),
            ),
            *(layers.GroupNormalization(2), layers.Conv2DTranspose(3, 2), layers.Dropout(0.0)),
            *(layers.Flatten(), layers.Dense(2)),
        ]
    )
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, (3, 2), bias=False), nn.BatchNorm2d(4, 1e-3, 0.01), nn.Tanh()),
        *(nn.Conv2d(4, 8, 2, groups=4, bias=False), nn.GroupNorm(2, 8, 1e-3)),
        *(nn.ConvTranspose2d(8, 3, 2), nn.Flatten(), nn.Linear(48, 2)),
    )
    expected = train_keras(theirs, sgd := library.optimizers.SGD(0.01, 0.9), 2, IMAGES)
    optimizer = optim.SGD(model.parameters(), momentum=0.9)
    report = to_torch(by_tensorflow(path, model=theirs, optimizer=sgd), model, optimizer)
    assert list(report.not_held) == ["optimizer.momentum", "optimizer.nesterov"]
    images = IMAGES.transpose(0, 3, 1, 2)
    np.testing.assert_allclose(train_torch(model, optimizer, 0, images), expected, atol=1e-5)
    train_keras(theirs, sgd, 2, IMAGES)
    train_torch(model.train(), optimizer, 2, images)
    # In training mode, since the two libraries estimate the running variance differently.
    found, expected = model.train()(torch.tensor(images)), theirs(IMAGES, training=True)
    np.testing.assert_allclose(found.detach(), expected, atol=1e-5)


class TheirText(tf_keras.Model):
    def __init__(self):
        super().__init__()
        layers = tf_keras.layers
        self.embed, self.norm = layers.Embedding(9, 4), layers.LayerNormalization()
        self.gate, self.value, self.mix = layers.Dense(4), layers.Dense(4), layers.Conv1D(2, 3)
        self.out = layers.Dense(2)

    def call(self, tokens):
        x = self.norm(self.embed(tokens))
        return self.out(tf.reshape(self.mix(tf.sigmoid(self.gate(x)) * self.value(x)), (8, -1)))


class Text(nn.Module):
    def __init__(self, first="value", second="gate"):
        super().__init__()
        self.table, self.norm, self.names = (
            nn.Embedding(9, 4),
            nn.LayerNorm(4, 1e-3),
            (first, second),
        )
        self.add_module(first, nn.Linear(4, 4))
        self.add_module(second, nn.Linear(4, 4))
        self.mix, self.out = nn.Conv1d(4, 2, 3), nn.Linear(4, 2)

    def forward(self, tokens):
        x, (value, gate) = self.norm(self.table(tokens)), map(self.get_submodule, self.names)
        return self.out(self.mix((gate(x).sigmoid() * value(x)).mT).flatten(1))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    tf_keras.utils.set_random_seed(0)
    train_keras(model := TheirText(), adam := legacy.Adam(0.01), 2, TOKENS)
    path = by_tensorflow(tmp_path_factory.mktemp("text") / "ckpt", model=model, optimizer=adam)
    return path, train_keras(model, adam, 2, TOKENS)


@pytest.mark.parametrize("names", [("value", "gate"), ("a", "b")])
def test_layers_of_one_shape_go_by_name_or_as_the_user_says(text, names):
    model, optimizer = torch.compile(Text(*names), backend="eager"), optim.Adam()
    given = {"a": "model/value"} if "a" in names else {}
    report = to_torch(text[0], model, optimizer, layers=given, flatten={"out": 2})
    assert {pair.live: pair.by for pair in report.pairs}[names[0]] == (
        "request" if given else "name"
    )
    with torch.compiler.set_stance("force_eager"):
        np.testing.assert_allclose(train_torch(model, optimizer, 2, TOKENS), text[1], atol=1e-6)


def with_rnn():
    model = Text()
    model.rnn = nn.GRUCell(2, 2)
    return model


def without_norm():
    model = Text()
    del model.norm
    return model


@pytest.mark.parametrize(
    ("build", "cls", "arguments", "message"),
    [
        (
            lambda: Text("a", "b"),
            optim.Adam,
            {},
            "Ambiguous: a, b could take any of model/gate, model/value",
        ),
        (lambda: Text("a", "b"), optim.Adam, {"partial": True}, "layers={'a': 'model/gate'}"),
        (with_rnn, optim.Adam, {}, r"Live, of a kind that cannot be moved: rnn \(GRUCell"),
        (without_norm, optim.Adam, {}, r"Saved, with no partner: model/norm \(normalisation"),
        (Text, optim.Adam, {"flatten": {}}, "pass flatten={'out': 2}"),
        (Text, optim.Adam, {"flatten": {"mix": 2}}, "'mix', which is no Linear"),
        (Text, optim.Adam, {"layers": {"out": "model/gate"}}, "which does not fit"),
        (Text, optim.Adam, {"layers": {"ouch": None}}, "no module with weights"),
        (Text, optim.Adam, {"saved_optimizer": "sgd"}, "no such optimizer"),
        (Text, optim.RMSprop, {}, "does not fit the live RMSprop: it is adam"),
        (lambda: Text().double(), optim.Adam, {}, "cast=True"),
    ],
)
def test_what_would_be_a_guess_is_an_error_that_changes_nothing(
    text, build, cls, arguments, message
):
    model = build()
    optimizer = cls(model.parameters())
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(keepstep.MismatchError, match=message):
        to_torch(text[0], model, optimizer, **{"flatten": {"out": 2}} | arguments)
    assert_same(dict(model.state_dict()), before)
    assert (optimizer.iterations, optimizer.lr, len(optimizer.state)) == (0, 0.001, 0)


def test_a_partial_move_reports_the_layers_left_on_either_side(text):
    model = with_rnn()
    del model.norm
    report = to_torch(text[0], model, flatten={"out": 2}, partial=True)
    assert report.not_held == {"rnn": "no saved layer went into it"}
    assert {"model/norm/gamma", "optimizer/iter"} <= set(report.unused)


def test_one_of_two_saved_models_is_chosen_with_its_optimizer(path):
    (first, second), optimizers = (
        (mlp(tf_keras), mlp(tf_keras)),
        (legacy.Adam(0.1), legacy.Adam(0.2)),
    )
    train_keras(first, optimizers[0], 1)
    expected = train_keras(second, optimizers[1], 2)
    by_tensorflow(path, g=first, d=second, g_adam=optimizers[0], d_adam=optimizers[1])
    model, optimizer = torch_mlp(), optim.Adam()
    with pytest.raises(keepstep.MismatchError, match="Ambiguous"):
        to_torch(path, model, optimizer)
    assert to_torch(path, model, optimizer, select="d").settings["learning_rate"] == 0.2
    np.testing.assert_allclose(train_torch(model, optimizer, 0), expected, atol=1e-6)


def test_a_run_of_tensorflow_1_continues_from_its_flat_names(path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.set_random_seed(0)
        out = tf.constant(X)
        for name, width in (("dense", 3), ("dense_1", 3), ("dense_2", 2)):
            kernel = tf.compat.v1.get_variable(f"{name}/kernel", (3, width))
            out = out @ kernel + tf.compat.v1.get_variable(f"{name}/bias", (width,))
            out = tf.tanh(out) if width == 3 else out
        step = v1.AdamOptimizer(0.02).minimize(tf.reduce_mean((out - Y) ** 2))
        session.run(tf.compat.v1.global_variables_initializer())
        for number in range(6):
            if number == 3:
                v1.Saver().save(session, str(path), write_meta_graph=False)
            session.run(step)
        expected = session.run(out)
    model, optimizer = torch_mlp(), optim.Adam(learning_rate=0.02, epsilon=1e-8)
    assert to_torch(path, model, optimizer).step == 3
    np.testing.assert_allclose(train_torch(model, optimizer, 3), expected, atol=3e-6)


def test_the_example_ends_in_pytorch_where_keras_does(capsys):
    runpy.run_path(str(ROOT / "examples/keras_to_pytorch.py"))
    *_, alone, moved, gap = capsys.readouterr().out.splitlines()
    assert alone.split()[-2] == moved.split()[-2]
    assert float(moved.split()[-2].rstrip("%")) > 85
    assert float(gap.split()[-1].rstrip(".")) < 1e-3
