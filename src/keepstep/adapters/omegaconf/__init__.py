"""OmegaConf's configs, as Hydra makes them. An interpolation is saved as its text."""

import contextlib
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf, flag_override

from keepstep.adapters.omegaconf import private
from keepstep.adapters.python.configs import ConfigAdapter
from keepstep.adapters.python.containers import ListAdapter
from keepstep.graph import registry
from keepstep.graph.adapter import Info


@contextlib.contextmanager
def _writable(config: Any) -> Iterator[None]:
    with flag_override(config, ["readonly", "struct"], [False, False]):
        yield


def _unresolved(config: Any) -> Any:
    """The items as they were written, with the nested configs themselves."""
    plain: Any = OmegaConf.to_container(config, resolve=False)
    for key in plain if isinstance(plain, dict) else range(len(plain)):
        if isinstance(plain[key], dict | list | tuple):
            plain[key] = config[key]
    return plain


class _DictConfigAdapter(ConfigAdapter):
    def entries(self, obj: Any) -> dict[Any, Any]:
        return dict(_unresolved(obj))

    def info(self, obj: Any) -> Info:
        # A nested one needs no class, since its parent makes a config of any dict that it is given.
        return super().info(obj) if private.is_root(obj) else {}

    def accepts_key(self, obj: Any, key: Any) -> bool:
        return True

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        with _writable(obj):
            for key, value in changes.items():
                obj[key] = value


class _ListConfigAdapter(ListAdapter):
    def children(self, obj: Any) -> Any:
        return _unresolved(obj)

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        with _writable(obj):
            super().update(obj, changes)

    def reset(self, obj: Any, children: Any) -> None:
        with _writable(obj):
            super().reset(obj, children)


registry.add(_DictConfigAdapter(), DictConfig)
registry.add(_ListConfigAdapter(), ListConfig)
