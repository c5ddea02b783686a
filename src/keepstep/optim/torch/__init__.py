"""The optimizers for PyTorch."""

from keepstep.optim.torch.algorithms import SGD, Adam, RMSprop
from keepstep.optim.torch.base import Optimizer

__all__ = ["SGD", "Adam", "Optimizer", "RMSprop"]
