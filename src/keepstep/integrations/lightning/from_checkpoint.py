"""A replacement for Lightning's `load_from_checkpoint`, since that one ignores plugins."""

import inspect
from typing import Any, TypeVar

import torch

from keepstep import CheckpointOptions, UnsupportedError
from keepstep.integrations.common.storage import Location, Storage
from keepstep.integrations.lightning import hyperparameters, plugin, private
from keepstep.integrations.lightning.packages import package_of

Module = TypeVar("Module")


def load_from_checkpoint(
    cls: type[Module],
    path: Location,
    *,
    map_location: object = None,
    strict: bool | None = None,
    checkpoint_options: CheckpointOptions | None = None,
    **overrides: object,
) -> Module:
    """Create a module or a data module with a checkpoint's hyperparameters and state.

    Args:
        cls: A subclass of `LightningModule` or `LightningDataModule`.
        path: A checkpoint, or a folder of checkpoints to load the latest one.
        map_location: The device to load on to, or a dict from the saved devices to the wanted
            ones. By default it is the CPU.
        strict: Whether the saved keys must match the module's keys exactly.
        checkpoint_options: Rarely needed settings.
        **overrides: Constructor arguments that replace the saved ones.

    Raises:
        UnsupportedError: A hyperparameter is an object, or it is a class or function that is not
            PyTorch's and that the constructor does not mention. Pass it as an override.

    Examples:
        >>> import lightning
        >>> from keepstep.integrations.lightning import KeepstepIO, load_from_checkpoint
        >>> class Net(lightning.LightningModule):
        ...     def __init__(self, width, dropout=0.1):
        ...         super().__init__()
        ...         self.save_hyperparameters()
        >>> trainer = lightning.Trainer(plugins=[KeepstepIO()], logger=False)
        >>> trainer.strategy.connect(Net(width=16))
        >>> trainer.save_checkpoint("runs/last.ckpt")
        >>> model = load_from_checkpoint(Net, "runs/last.ckpt", dropout=0.0)
        >>> model.hparams.width, model.hparams.dropout
        (16, 0.0)
    """
    package_of(cls)
    storage, key = Storage(checkpoint_options).local, cls.CHECKPOINT_HYPER_PARAMS_KEY  # type: ignore[attr-defined]
    path = storage.absolute(path)  # An error must not show a URL's token.
    checkpoint = plugin.load_latest(
        plugin.KeepstepIO(storage.options),
        path,
        lambda at: plugin.load(at, map_location, storage, cls),
    )
    saved = checkpoint.setdefault(key, {})
    if isinstance(saved, dict):
        _refuse_not_loaded(
            cls, path, {name: saved[name] for name in saved.keys() - overrides.keys()}
        )
    module: Any = private.create_module(cls, checkpoint, strict, overrides)
    tensors = (value for value in checkpoint["state_dict"].values() if torch.is_tensor(value))
    if isinstance(module, torch.nn.Module) and (first := next(tensors, None)) is not None:
        module.to(first.device)
    return module  # type: ignore[no-any-return]


def _refuse_not_loaded(cls: type, path: Location, saved: dict[str, Any]) -> None:
    """Raise `UnsupportedError` if the constructor takes a hyperparameter that was not rebuilt."""
    parameters = inspect.signature(cls).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    lost = {
        name: found.name
        for name, value in sorted(saved.items())
        if (takes_all or name in parameters)
        and (found := next(hyperparameters.not_loaded(value), None))
    }
    if lost:
        raise UnsupportedError(
            f"{path} has hyperparameters that keepstep does not make again, since it runs no code "
            f"that a file names: {', '.join(f'{name} ({what})' for name, what in lost.items())}. "
            f"Pass them yourself, as in load_from_checkpoint({cls.__name__}, path, "
            f"{next(iter(lost))}=...)."
        )
