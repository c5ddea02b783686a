"""Resuming `model.learn` of Stable-Baselines3."""

from keepstep.integrations.sb3.learning import learn

__all__ = ["learn"]
