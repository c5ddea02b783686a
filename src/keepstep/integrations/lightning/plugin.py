"""`KeepstepIO`: Lightning's checkpoints, durable, checksummed and free of pickle."""

import functools
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from numbers import Integral
from typing import Any

import keepstep
from keepstep import CheckpointOptions, NotFoundError
from keepstep.expert import Location, NamedSaves, alone, locate, open_listing, save_tree, warn
from keepstep.integrations.lightning import contents, fallback, private
from keepstep.integrations.lightning.packages import CHECKPOINT_IOS

# Where `ExactResume` puts its state.
EXACT_RESUME = "keepstep_exact_resume"
_STEP_KEYS = ("global_step", "step", "iteration")


class KeepstepIO(*CHECKPOINT_IOS):  # type: ignore[misc]
    """A plugin for a `Trainer` or a `Fabric`. Each `.ckpt` is then a checkpoint folder.

    If `last.ckpt` or an HPC checkpoint is unfinished or damaged, the newest good checkpoint is
    loaded with a warning. It reads Lightning's own `.ckpt` files too, and runs no code from them.

    Args:
        options: Rarely needed settings.

    Examples:
        >>> import lightning
        >>> from keepstep.integrations.lightning import KeepstepIO
        >>> fabric = lightning.Fabric(plugins=[KeepstepIO()])
        >>> fabric.save("runs/last.ckpt", {"model": torch.nn.Linear(3, 1), "step": 7})
        >>> keepstep.load("runs/last.ckpt", select="step")
        7
    """

    def __init__(self, options: CheckpointOptions | None = None) -> None:
        super().__init__()
        self._shared_options = options
        self._options = alone(options)  # Lightning gathers the state, and saves on one rank.
        self._saves = NamedSaves(options)
        self._trainer: weakref.ref[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None}

    def __repr__(self) -> str:
        return f"KeepstepIO({self._options!r})"

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: Any = None
    ) -> None:
        """Save, and return once the checkpoint is durable."""
        if storage_options is not None:
            raise TypeError("KeepstepIO takes no storage_options. Give it CheckpointOptions.")
        store, target = locate(path, self._options)
        if store.is_alias(target):  # A `last.ckpt` link must not be written through.
            store.delete(target)
        save(self, target, checkpoint, self._options)

    def load_checkpoint(
        self,
        path: Location,
        map_location: Callable[..., Any] | Any = None,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Read a checkpoint on to the host, or on to the devices that `map_location` names."""
        return load_latest(self, path, lambda at: load(at, map_location, self._options))

    def remove_checkpoint(self, path: Location) -> None:
        """Delete a checkpoint of this run, in the order that is safe against a crash."""
        store, target = locate(path, self._options)
        if os.path.isfile(target):  # One of Lightning's own, which may be cut short.
            store.delete(target)
            return
        with suppress(NotFoundError):
            if store.is_alias(target) or self._saves.may_delete(target):
                keepstep.delete(target, options=self._options)

    def _saves_of(self, trainer: Any) -> NamedSaves:
        """Another trainer with the same plugin has a run of its own."""
        if trainer is not None:
            if self._trainer is not None and self._trainer() is not trainer:
                self._saves = NamedSaves(self._options)
            self._trainer = weakref.ref(trainer)
        return self._saves


def options_of(plugin: KeepstepIO) -> CheckpointOptions | None:
    """A plugin's options as they were given, for what all ranks do together."""
    return plugin._shared_options


def save(
    plugin: KeepstepIO, path: str, checkpoint: dict[str, Any], options: CheckpointOptions | None
) -> None:
    """Save a checkpoint, with its step and its metrics where `keepstep ls` finds them."""
    steps, trainer = (checkpoint.get(key) for key in _STEP_KEYS), private.calling_trainer()
    step = next((int(step) for step in steps if isinstance(step, Integral)), None)
    if (exact := checkpoint.get(EXACT_RESUME)) is not None:
        measured_at = exact.get("validated", {})
        logged = {n: v for n, v in exact["metrics"].items() if measured_at.get(n, step) == step}
    else:
        logged = private.logged_metrics(trainer) if trainer else {}
    metrics = {name: float(value) for name, value in logged.items() if value.numel() == 1}
    is_in_run_folder = trainer is not None and _lies_in(path, checkpoint_folders(trainer))
    if is_in_run_folder and "://" in path and "://" not in "".join(checkpoint_folders(trainer)):
        raise ValueError(
            f"Lightning takes the folder of {path} for a local one, since its URL has been through "
            "pathlib, and so would not find the run again. Pass default_root_dir as a str."
        )
    destination = plugin._saves_of(trainer).destination(path, is_in_run_folder=is_in_run_folder)
    save_tree(destination, contents.to_stored(checkpoint), options, step=step, metrics=metrics)


def load(
    path: Location, map_location: Any, options: CheckpointOptions | None, cls: type | None = None
) -> dict[str, Any]:
    """Load the checkpoint at a path, with the hyperparameters for a class of modules."""
    moves = map_location if isinstance(map_location, Mapping) else None
    is_device = moves is None and not (map_location is None or callable(map_location))
    device = map_location if is_device else "cpu"
    read = functools.partial(keepstep.load, path, framework=None, device=device, options=options)
    try:
        stored = read()
    except keepstep.UnsupportedError:
        with closing(open_listing(path, options)) as listing:
            stored = contents.without_pickled_hyperparameters(listing.graph, read)
    return contents.from_stored(stored, cls, moves)


def load_latest(
    plugin: KeepstepIO, path: Location, load_one: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """Load a checkpoint, or the one to take in its place. A `fit` then continues that run."""
    path, trainer = locate(path, plugin._options)[1], private.calling_trainer()
    folders, is_users = (
        checkpoint_folders(trainer) if trainer else [],
        not private.picks_checkpoint(),
    )
    found = fallback.load_or_fall_back(
        path, load_one, folders, plugin._options, is_users_choice=is_users
    )
    if found is not None:
        source, loaded = found
        # A checkpoint from any other folder is only the starting point of a new run.
        if trainer is None or (
            trainer.state.fn == "fit" and _lies_in(source, [*folders, trainer.default_root_dir])
        ):
            plugin._saves_of(trainer).note_resume(source, folders)
        return loaded
    if trainer is None or trainer.state.fn != "fit":
        raise NotFoundError(f"The save at {path} is unfinished, and there is none beside it.")
    warn(
        "first-save-unfinished",
        f"Starting afresh: the run was killed during its first save, to {path}.",
    )
    return private.no_checkpoint(trainer)


def checkpoint_folders(trainer: Any) -> list[str]:
    """The folders that a trainer's callbacks save to."""
    folders = (getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks)
    return [os.fspath(folder) for folder in folders if folder]


def _lies_in(path: str, folders: list[str]) -> bool:
    return os.path.realpath(os.path.dirname(path)) in map(os.path.realpath, folders)
