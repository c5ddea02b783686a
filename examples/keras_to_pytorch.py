"""Train a network on handwritten digits in Keras, and finish the run in PyTorch.

Keras trains on too, so that the two endings can be compared.
"""

import tempfile

import keras
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import keepstep

HALF = 14  # Steps in each framework.

digits = load_digits()
images, labels = (digits.images[..., None] / 16).astype("float32"), digits.target
batches = [(images[i::29], labels[i::29]) for i in range(2 * HALF + 1)]

keras.utils.set_random_seed(0)
layers = keras.layers
theirs = keras.Sequential(
    [
        layers.Conv2D(8, 3, activation="tanh"),
        layers.Flatten(),
        layers.Dense(32, activation="tanh"),
        layers.LayerNormalization(),
        layers.Dense(10),
    ]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
theirs.compile(keras.optimizers.Adam(0.01, beta_2=0.99), loss, jit_compile=False)
for x, y in batches[:HALF]:
    theirs.train_on_batch(x, y)

model = nn.Sequential(
    *(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 6 * 6, 32), nn.Tanh()),
    *(nn.LayerNorm(32, eps=1e-3), nn.Linear(32, 10)),
)
adam = keepstep.optim.Adam(model.parameters())
with tempfile.TemporaryDirectory() as folder:
    saved = keepstep.Checkpoint(model=theirs).write(f"{folder}/keras")
    print(keepstep.migrate.to_torch(saved, model, adam))


def channels_first(x):
    return torch.tensor(x).permute(0, 3, 1, 2)


for x, y in batches[HALF:-1]:
    adam.minimize(nn.functional.cross_entropy(model(channels_first(x)), torch.tensor(y)))
    theirs.train_on_batch(x, y)

x, y = batches[-1]  # Neither has trained on these.
ours, reference = model(channels_first(x)).detach().numpy(), theirs.predict_on_batch(x)
for name, logits in (("Keras alone", reference), ("Keras, then PyTorch", ours)):
    print(f"{name}: {np.mean(logits.argmax(1) == y):.1%} right")
print(f"The largest difference between their outputs is {np.abs(ours - reference).max():.0e}.")
