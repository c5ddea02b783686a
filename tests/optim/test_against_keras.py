"""Two hundred steps beside the real optimizers of tf_keras, TF1 and Keras 3."""

import functools
import json

import jax
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import tf_keras
import torch

from keepstep import optim
from keepstep.optim import jax as optim_jax

pytestmark = pytest.mark.slow

STEPS, SHAPE = 200, (12, 5)
TOLERANCE = {"float32": 1e-6, "float64": 1e-12}
DRAW = np.random.default_rng(0)
START = DRAW.normal(0, 0.25, SHAPE).astype("float32")
# Gradients of every size down to below epsilon, which is where the rules part ways.
SCALES = np.logspace(-9, 0, START.size).reshape(SHAPE).T.reshape(SHAPE)
DENSE = (DRAW.normal(0.2, 1, (STEPS, *SHAPE)) * SCALES).astype("float32")
ROWS = DRAW.integers(0, SHAPE[0] - 1, (STEPS, 6))
VALUES = DENSE[:, :6]

# Powers of two, since compilers round a float32 schedule each in their own way.
FALLING = ("InverseTimeDecay", (0.002, 8, 0.5))
CASES = [
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "beta_1": 0.8, "beta_2": 0.95, "learning_rate": FALLING}),
    ("SGD", {"learning_rate": 0.001}),
    ("SGD", {"momentum": 0.9, "learning_rate": FALLING}),
    ("SGD", {"momentum": 0.7, "nesterov": True, "learning_rate": FALLING}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "rho": 0.95}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "learning_rate": FALLING}),
]
SOURCES = {"legacy": "legacy", "tf_keras": "current", "keras": "current", "tf1": "tf1"}
RUNS = [
    *((s, *case) for s in SOURCES for case in CASES if (s, case) != ("tf1", CASES[1])),
    *(("legacy", name, {"decay": 0.1}) for name in ("Adam", "SGD", "RMSprop")),
]


def with_schedule(arguments, library):
    if not isinstance(rate := arguments.get("learning_rate"), tuple):
        return arguments
    return arguments | {"learning_rate": getattr(library, rate[0])(*rate[1])}


def tf1_optimizer(name, arguments, count):
    given, train = dict(arguments), tf.compat.v1.train
    rate = given.pop("learning_rate", 0.001)
    current = (lambda: rate(count)) if callable(rate) else rate
    if name == "Adam":
        return train.AdamOptimizer(current)
    if name == "RMSprop":
        return train.RMSPropOptimizer(current, given.pop("rho", 0.9), **given)
    if given:
        return train.MomentumOptimizer(current, given["momentum"], use_nesterov="nesterov" in given)
    return train.GradientDescentOptimizer(current)


@functools.cache
def reference(run):
    """The final weights, by dtype and by whether their gradients were sparse."""
    source, name, arguments = RUNS[run]
    library = keras if source == "keras" else tf_keras
    arguments, count = with_schedule(arguments, library.optimizers.schedules), tf.Variable(0)
    kinds = [(d, s) for d in TOLERANCE for s in (False, True) if not (s and source == "keras")]
    make = keras.Variable if source == "keras" else tf.Variable
    weights = [make(START.astype(dtype), dtype=dtype) for dtype, _ in kinds]
    if source == "tf1":
        optimizer = tf1_optimizer(name, arguments, count)
    elif source == "legacy":
        optimizer = getattr(library.optimizers.legacy, name)(**arguments)
    else:
        optimizer = getattr(library.optimizers, name)(**arguments)
    return in_tensorflow(optimizer, weights, kinds, count)


def in_tensorflow(optimizer, weights, kinds, count):
    def gradient(step, dtype, sparse):
        if not sparse:
            return tf.cast(tf.constant(DENSE)[step], dtype)
        rows, values = tf.constant(ROWS)[step], tf.cast(tf.constant(VALUES)[step], dtype)
        return tf.IndexedSlices(values, rows, tf.constant(SHAPE, tf.int64))

    @tf.function(autograph=False)
    def one_step():
        grads = [gradient(count.read_value(), *kind) for kind in kinds]
        optimizer.apply_gradients(zip(grads, weights, strict=True))
        count.assign_add(1)

    for _ in range(STEPS):
        one_step()
    return {kind: weight.numpy() for kind, weight in zip(kinds, weights, strict=True)}


def assert_close(found, run, dtype, sparse):
    source, name, _ = RUNS[run]
    # TF1's Adam multiplies its powers of beta up in float32 variables.
    tolerance = 1e-6 if (source, name) == ("tf1", "Adam") else TOLERANCE[dtype]
    expected = reference(run)[dtype, sparse]
    assert np.abs(expected - START).max() > 0.003
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=f"{dtype} {sparse}")


def each_run(*sources):
    runs = {
        i: "-".join([s, name, *given]) for i, (s, name, given) in enumerate(RUNS) if s in sources
    }
    return pytest.mark.parametrize("run", list(runs), ids=list(runs.values()))


@each_run(*SOURCES)
def test_pytorch_follows_tensorflow_with_dense_and_sparse_gradients(run):
    source, name, arguments = RUNS[run]
    optimizer = getattr(optim, name)(**with_schedule(arguments, optim), variant=SOURCES[source])
    weights = {kind: torch.tensor(START.astype(kind[0])) for kind in reference(run)}
    for step in range(STEPS):
        grads = []
        for (_, sparse), weight in weights.items():
            grad = torch.tensor((VALUES if sparse else DENSE)[step], dtype=weight.dtype)
            if sparse:
                grad = torch.sparse_coo_tensor(ROWS[None, step], grad, SHAPE, check_invariants=True)
            grads.append(grad)
        optimizer.apply_gradients(zip(grads, weights.values(), strict=True))
    for kind, weight in weights.items():
        assert_close(weight.numpy(), run, *kind)


@each_run("legacy", "tf_keras", "tf1")
def test_tensorflow_follows_its_own_optimizers_with_dense_and_sparse_gradients(run):
    source, name, arguments = RUNS[run]
    make, kinds = getattr(optim.tensorflow, name), list(reference(run))
    optimizer = make(**with_schedule(arguments, optim), variant=SOURCES[source])
    weights = [tf.Variable(START.astype(dtype)) for dtype, _ in kinds]
    for kind, weight in in_tensorflow(optimizer, weights, kinds, tf.Variable(0)).items():
        assert_close(weight, run, *kind)


@each_run("legacy", "keras", "tf1")
def test_jax_follows_tensorflow_under_jit(run):
    source, name, arguments = RUNS[run]
    make = getattr(optim_jax, name.lower())
    transform = make(**with_schedule(arguments, optim), variant=SOURCES[source])

    def one_step(carried, grad):
        params, state = carried
        updates, state = transform.update({d: grad.astype(d) for d in params}, state)
        return (optax.apply_updates(params, updates), state), None

    with jax.enable_x64():
        params = {dtype: jax.numpy.asarray(START, dtype) for dtype in TOLERANCE}
        (params, state), _ = jax.lax.scan(one_step, (params, transform.init(params)), DENSE)
    assert state.count == STEPS
    for dtype, weight in params.items():
        assert_close(weight, run, dtype, False)


@pytest.mark.parametrize("name", ["Adam", "SGD", "RMSprop"])
def test_a_legacy_optimizers_config_and_weights_carry_its_run_on(name):
    arguments = {"amsgrad": True} if name == "Adam" else {"momentum": 0.5}
    arguments |= {"centered": True} if name == "RMSprop" else {}
    rate = tf_keras.optimizers.schedules.ExponentialDecay(0.01, 2, 0.5)
    theirs = getattr(tf_keras.optimizers.legacy, name)(rate, **arguments)
    variables = [tf.Variable(START), tf.Variable(START[0])]
    for grad in DENSE[:3]:
        theirs.apply_gradients(zip([grad, grad[-1]], variables, strict=True))
    params = [torch.tensor(variable.numpy(), requires_grad=True) for variable in variables]
    ours = getattr(optim, name).from_config(theirs.get_config(), params)
    ours.set_weights(theirs.get_weights())
    for grad in DENSE[3:6]:
        theirs.apply_gradients(zip([grad, grad[-1]], variables, strict=True))
        ours.apply_gradients(zip([grad, grad[-1]], params, strict=True))
    found = [*(param.detach() for param in params), *ours.get_weights()]
    for value, expected in zip(found, [*variables, *theirs.get_weights()], strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-6)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_a_current_config_picks_its_variant_and_options_that_are_lacking_are_refused(library):
    ours = optim.RMSprop.from_config(library.optimizers.RMSprop(0.5, rho=0.25).get_config())
    assert (ours.variant, ours.lr, ours.rho) == ("current", 0.5, 0.25)
    with pytest.raises(ValueError, match="sets clipnorm, weight_decay"):
        optim.Adam.from_config(library.optimizers.Adam(clipnorm=1, weight_decay=0.1).get_config())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("InverseTimeDecay", (0.1, 7, 0.5)),
        ("InverseTimeDecay", (0.1, 7, 0.5, True)),
        ("ExponentialDecay", (0.1, 7, 0.9)),
        ("ExponentialDecay", (0.1, 7, 0.9, True)),
        ("PolynomialDecay", (0.1, 9)),
        ("PolynomialDecay", (0.1, 9, 0.01, 0.5, True)),
        ("PiecewiseConstantDecay", ([3, 10], [0.1, 0.01, 0.3])),
        ("CosineDecay", (0.1, 20, 0.1)),
        ("CosineDecay", {"initial_learning_rate": 0.0, "warmup_target": 0.1, "warmup_steps": 5}),
    ],
)
def test_a_schedule_gives_kerass_values_and_takes_its_config(name, arguments):
    cls = getattr(tf_keras.optimizers.schedules, name)
    theirs = cls(decay_steps=20, **arguments) if isinstance(arguments, dict) else cls(*arguments)
    ours = getattr(optim, name).from_config(theirs.get_config())
    expected = [float(theirs(step)) for step in range(30)]
    for found in (
        [ours(step) for step in range(30)],
        [ours(step) for step in torch.arange(30)],
        jax.jit(jax.vmap(ours))(np.arange(30)),
        tf.function(lambda steps: tf.map_fn(ours, steps, fn_output_signature=tf.float32))(
            tf.range(30)
        ),
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8)
    assert ours.get_config() == theirs.get_config()
    stored = json.dumps(optim.schedules.serialize(ours))
    assert optim.schedules.deserialize(json.loads(stored)) == ours
