"""Adapters for OmegaConf's configs, which Hydra creates. Interpolations are saved unresolved."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, flag_override

from keepstep.adapters.omegaconf import private
from keepstep.adapters.python.configs import ConfigAdapter
from keepstep.adapters.python.containers import ListAdapter
from keepstep.graph import registry
from keepstep.graph.adapter import Info


@contextlib.contextmanager
def _writable(config: DictConfig | ListConfig) -> Iterator[None]:
    with flag_override(config, ["readonly", "struct"], [False, False]):
        yield


def _unresolved(config: DictConfig | ListConfig) -> Any:
    """Return a config's items without resolving interpolations. Nested configs stay configs."""
    plain: Any = OmegaConf.to_container(config, resolve=False)
    for key in plain if isinstance(plain, dict) else range(len(plain)):
        if isinstance(plain[key], dict | list | tuple):
            plain[key] = config[key]
    return plain


class _DictConfigAdapter(ConfigAdapter[DictConfig]):
    def entries(self, obj: DictConfig) -> dict[Hashable, object]:
        return dict(_unresolved(obj))

    def info(self, obj: DictConfig) -> Info:
        # A nested config needs no stored class, since its parent turns any dict into a config.
        return super().info(obj) if private.is_root(obj) else {}

    def accepts_key(self, obj: DictConfig, key: object) -> bool:
        return True

    def update(self, obj: DictConfig, changes: dict[str, object]) -> None:
        with _writable(obj):
            for key, value in changes.items():
                obj[key] = value


class _ListConfigAdapter(ListAdapter):
    def children(self, obj: ListConfig) -> list[object]:
        return list(_unresolved(obj))

    def update(self, obj: ListConfig, changes: dict[int, object]) -> None:
        with _writable(obj):
            super().update(obj, changes)

    def reset(self, obj: ListConfig, children: list[object]) -> None:
        with _writable(obj):
            super().reset(obj, children)


registry.add(_DictConfigAdapter(), DictConfig)
registry.add(_ListConfigAdapter(), ListConfig)
