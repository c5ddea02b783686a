"""`KeepstepIO`, which makes Lightning's checkpoints durable, checksummed and free of pickle."""

import functools
import os
import re
import weakref
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import keepstep
from keepstep import CheckpointOptions, NotFoundError, UnsupportedError
from keepstep.integrations.common import check_command
from keepstep.integrations.common.checks import Checks
from keepstep.integrations.common.named_run import Fallback, NamedRun
from keepstep.integrations.common.storage import (
    Location,
    SavedTree,
    Storage,
)
from keepstep.integrations.lightning import contents, packages, private, scratch
from keepstep.runtime.warnings import WarningScope, current_scope

# The key under which `ExactResume` stores its state in a checkpoint.
EXACT_RESUME = "keepstep_exact_resume"
_STEP_KEYS = ("global_step", "step", "iteration")
# The names that mean "the latest state of the run", and not one particular step.
_LATEST = re.compile(r"(last(-v?[0-9]+)?|hpc_ckpt_[0-9]+)(-alt[0-9a-f]{6})?\.ckpt")
_PLUGIN_BASES = [package.plugins.CheckpointIO for package in packages.imported()]


class HasChecks:
    """The base class of `ExactResume`.

    The plugin uses it to find that callback among the trainer's, and to apply its `harmless=`.
    """

    _checks: Checks


class KeepstepIO(*_PLUGIN_BASES):  # type: ignore[misc]
    """A checkpoint plugin for a `Trainer` or a `Fabric`. Each `.ckpt` becomes a folder.

    If `last.ckpt` or an HPC checkpoint is unfinished or damaged, the plugin loads the newest valid
    checkpoint and warns. It also reads `.ckpt` files in Lightning's own format, without running any
    code from them. If the trainer has an `ExactResume` callback, the codes in its `harmless=` apply
    to the plugin's warnings too.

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
        self._storage = Storage(options).local  # Lightning gathers the state and saves on one rank.
        self._run, self._loaded_path = NamedRun(options), ""
        self._trainer: weakref.ref[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None}

    def __repr__(self) -> str:
        return f"KeepstepIO({self._storage.options!r})"

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: object = None
    ) -> None:
        """Save, and return once the checkpoint is durable."""
        if storage_options is not None:
            raise TypeError("KeepstepIO takes no storage_options. Give it CheckpointOptions.")
        target = self._storage.absolute(path)
        self._storage.remove_symlink(target)  # `last.ckpt` may be a symlink.
        save(self, target, checkpoint, self._storage.options)

    def load_checkpoint(
        self,
        path: Location,
        map_location: object = None,
        weights_only: bool | None = None,
    ) -> dict[str, Any]:
        """Read a checkpoint into host memory, or on to the devices that `map_location` names."""
        return load_latest(self, path, lambda at: load(at, map_location, self._storage))

    def remove_checkpoint(self, path: Location) -> None:
        """Delete a checkpoint of this run, in an order that is safe if the process crashes."""
        self._run_of(None).delete(self._storage.absolute(path))

    def _run_of(self, trainer: Any) -> NamedRun:
        """Return the run of `trainer`. A second trainer that reuses the plugin starts a new run."""
        if private.is_outside_run():
            return NamedRun(self._storage.options)
        if trainer is not None:
            if self._trainer is not None and self._trainer() is not trainer:
                self._run = NamedRun(self._storage.options)
            self._trainer = weakref.ref(trainer)
        return self._run


def plugin_of(trainer: Any) -> KeepstepIO | None:
    """Return the trainer's plugin, if it has one."""
    io = trainer.strategy.checkpoint_io
    io = getattr(io, "checkpoint_io", io)  # The plugin may be inside an `AsyncCheckpointIO`.
    return io if isinstance(io, KeepstepIO) else None


def loaded_path(trainer: Any) -> str:
    """Return the checkpoint that the fit has resumed from, even if that was a fallback."""
    io = plugin_of(trainer)
    return (io and io._loaded_path) or str(trainer.ckpt_path)


def options_of(plugin: KeepstepIO) -> CheckpointOptions | None:
    """Return the options as the user passed them, for operations that involve all ranks."""
    return plugin._shared_options


def run_of(plugin: KeepstepIO, trainer: Any) -> NamedRun:
    """Return the run that the plugin saves `trainer`'s checkpoints to."""
    return plugin._run_of(trainer)


def save(
    plugin: KeepstepIO, path: str, checkpoint: dict[str, Any], options: CheckpointOptions | None
) -> None:
    """Save a checkpoint, and record its step and metrics in the manifest for `keepstep ls`."""
    steps, trainer = (checkpoint.get(key) for key in _STEP_KEYS), private.calling_trainer()
    step = next((int(step) for step in steps if isinstance(step, Integral)), None)
    if (exact := checkpoint.get(EXACT_RESUME)) is not None:
        measured_at = exact.get("validated", {})
        logged = {n: v for n, v in exact["metrics"].items() if measured_at.get(n, step) == step}
    else:
        logged = private.logged_metrics(trainer) if trainer else {}
    metrics = {name: float(value) for name, value in logged.items() if value.numel() == 1}
    is_of_run = trainer is not None and not private.is_outside_run()
    is_in_run_folder = is_of_run and _is_directly_in(path, checkpoint_folders(trainer))
    if is_in_run_folder and "://" in path and "://" not in "".join(checkpoint_folders(trainer)):
        raise ValueError(
            f"Lightning takes the folder of {path} for a local one, since its URL has been through "
            "pathlib, and so would not find the run again. Pass default_root_dir as a str."
        )
    run, tree = plugin._run_of(trainer), contents.to_stored(checkpoint)
    with _warning_scope(trainer).active():
        run.save(path, tree, options, step=step, metrics=metrics, is_in_run_folder=is_in_run_folder)


def load(
    path: Location, map_location: object, storage: Storage, cls: type | None = None
) -> dict[str, Any]:
    """Load the checkpoint at `path`. `cls` is the module class that gets the hyperparameters."""
    device_map = map_location if isinstance(map_location, Mapping) else None
    is_device = device_map is None and not (map_location is None or callable(map_location))
    device = map_location if is_device else "cpu"
    read = functools.partial(
        keepstep.load, path, framework=None, device=device, options=storage.options
    )
    try:
        stored = read()
    except keepstep.UnsupportedError:
        with storage.open(path) as saved:
            stored = contents.without_pickled_hyperparameters(saved, read)
    return contents.from_stored(stored, cls, device_map)


def load_latest(
    plugin: KeepstepIO, path: Location, load_one: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    """Load `path` with `load_one`. For `last.ckpt` or an HPC checkpoint, fall back if needed.

    If `fit` loads a checkpoint from one of its own folders, later saves continue that run.
    """
    path, trainer = plugin._storage.absolute(path), private.calling_trainer()
    if private.is_outside_run():
        return load_one(path)
    folders, warnings = checkpoint_folders(trainer) if trainer else [], _warning_scope(trainer)
    with warnings.active():
        if _LATEST.fullmatch(os.path.basename(path)):
            is_users = not private.picks_checkpoint()
            found = _fallback(plugin).load_latest(path, load_one, folders, is_users_choice=is_users)
        else:
            found = path, load_one(path)
    if found is not None:
        source, loaded = found
        plugin._loaded_path = source
        # A checkpoint from any other folder is only the starting point of a new run.
        if trainer is None or (
            trainer.state.fn == "fit"
            and _is_directly_in(source, [*folders, trainer.default_root_dir])
        ):
            plugin._run_of(trainer).continue_from(source, folders)
        return loaded
    if trainer is None or trainer.state.fn != "fit":
        raise NotFoundError(f"The save at {path} is unfinished, and there is none beside it.")
    warnings.warn(
        "first-save-unfinished",
        f"Starting from scratch: the run was killed during its first save, to {path}.",
    )
    return private.no_checkpoint(trainer)


def newest_checkpoint(plugin: KeepstepIO, trainer: Any) -> str | None:
    """Return the newest checkpoint in the trainer's folders that `fit` can resume from, if any."""
    with _warning_scope(trainer).active():
        return _fallback(plugin).newest("last.ckpt", checkpoint_folders(trainer))


def checkpoint_folders(trainer: Any) -> list[str]:
    """Return the folders that a trainer's checkpoint callbacks save to."""
    folders = (getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks)
    return [os.fspath(folder) for folder in folders if folder]


def _is_directly_in(path: str, folders: list[str]) -> bool:
    return os.path.realpath(os.path.dirname(path)) in map(os.path.realpath, folders)


def _warning_scope(trainer: Any) -> WarningScope:
    """Return the scope of the trainer's `ExactResume` if it has one, or else the current scope."""
    owners = (one for one in getattr(trainer, "callbacks", ()) if isinstance(one, HasChecks))
    return next((owner._checks.warnings for owner in owners), current_scope())


def _fallback(plugin: KeepstepIO) -> Fallback:
    return Fallback(plugin._storage, _is_resumable, _has_lightning_files)


def _is_resumable(saved: SavedTree) -> bool:
    """Return whether a checkpoint has training state, unlike one from `save_weights_only`."""
    return "loops" not in saved or "lr_schedulers" in saved


def _has_lightning_files(folder: str) -> bool:
    return any(path.is_file() for path in Path(folder).glob("*.ckpt"))


def _prepare_for_check(trainer: Any) -> None:
    """Under `keepstep check`, make a trainer save to the scratch folder, and wait for each save."""
    if trainer.state.fn == "fit" and not any(isinstance(c, HasChecks) for c in trainer.callbacks):
        raise UnsupportedError("keepstep check needs ExactResume() among the trainer's callbacks.")
    scratch.redirect_output(trainer)
    trainer.strategy.checkpoint_io = plugin_of(trainer) or KeepstepIO()


for _package in packages.imported() if check_command.is_running() else ():
    private.before_each_setup(_package, _prepare_for_check)
