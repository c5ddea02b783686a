"""A dataset that a spawned worker can import."""

import random

import numpy as np
import torch


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor([index / 20, random.random(), np.random.rand(), torch.rand(1).item()])
