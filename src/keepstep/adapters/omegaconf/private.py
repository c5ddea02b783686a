"""Every use of OmegaConf's private API."""

from omegaconf import DictConfig


def is_root(config: DictConfig) -> bool:
    """Whether a config is not nested in another config."""
    return config._get_parent() is None
