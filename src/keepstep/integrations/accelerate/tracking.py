"""Tracking the objects that an `Accelerator` holds, and warning about those that are left out."""

import functools
import gc
import inspect
import itertools
from collections.abc import Iterable
from typing import Any

from keepstep import (
    Checkpoint,
    ContainerAdapter,
    Gradients,
    RandomState,
    ResumableLoader,
    UnsupportedError,
    register_adapter,
)
from keepstep.integrations.accelerate import private
from keepstep.integrations.common import live_objects
from keepstep.integrations.common.checks import check_each_save
from keepstep.runtime.errors import require
from keepstep.runtime.warnings import DeferredWarning

accelerate = require("accelerate", "accelerate")


def checkpoint(accelerator: Any, **named: object) -> Checkpoint:
    """Return a `Checkpoint` of everything that an accelerator prepares or registers, now or later.

    The objects are saved as `model`, `model_1`, `optimizer`, `scheduler`, `registered` and so on,
    in the order in which they were prepared. The checkpoint also holds the gradient scaler, the
    global RNG state, and the batch count and gradients of an unfinished accumulation.

    A save warns if it comes inside a loop over a prepared loader that is not tracked. Saves do not
    call the hooks of `save_state`, so pass the objects that those hooks save.

    Args:
        accelerator: An `accelerate.Accelerator`.
        **named: More objects to track, as for `Checkpoint`. A prepared object that is passed here
            is saved under this name, so that the order of preparation no longer matters for it.

    Raises:
        UnsupportedError: The accelerator uses Megatron-LM or XLA.

    Examples:
        >>> import accelerate
        >>> from keepstep.integrations.accelerate import checkpoint
        >>> accelerator = accelerate.Accelerator()
        >>> model = accelerator.prepare(torch.nn.Linear(3, 1))
        >>> path = checkpoint(accelerator, step=0).write("runs/final")
        >>> list(keepstep.load(path, select="model"))
        ['weight', 'bias']
    """
    if not isinstance(accelerator, accelerate.Accelerator):
        raise TypeError(f"This takes an Accelerator first, not a {type(accelerator).__name__}.")
    private.check(accelerator)
    refuse_unsupported(accelerator)
    for name, value in named.items():
        if any(value is loader for loader in private.loaders(accelerator)):
            raise TypeError(
                f"A prepared loader cannot save its place exactly. Pass "
                f"{name}=keepstep.ResumableLoader(loader), and loop over that."
            )
    ckpt = Checkpoint(**named)
    ckpt.root = _Prepared(accelerator, vars(ckpt))
    check_each_save(ckpt, functools.partial(_find_untracked, accelerator, set()))
    return ckpt


def refuse_unsupported(accelerator: Any) -> None:
    """Raise `UnsupportedError` if keepstep cannot reach the accelerator's state."""
    kind = accelerator.distributed_type.value
    if kind in ("MEGATRON_LM", "XLA"):
        raise UnsupportedError(
            f"keepstep cannot save a run that uses {kind}, which keeps its state in a way of its "
            "own. Use DDP, FSDP or DeepSpeed, or that library's checkpoints."
        )


class _Accumulation:
    """The accelerator's gradient accumulation counter, as an object with a `state_dict`."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        return private.accumulation(self._accelerator)

    def load_state_dict(self, state: dict[str, int]) -> None:
        private.set_accumulation(self._accelerator, state)


class _Prepared:
    """Asks an accelerator for its objects at each save or restore.

    As the root of a checkpoint, it also has the global RNG state and accumulated gradients. A `Run`
    saves those by itself.
    """

    def __init__(self, accelerator: Any, named: dict[str, object], *, is_root: bool = True) -> None:
        self._accelerator, self._named, self._is_root = accelerator, named, is_root
        self._own: dict[str, object] = {"accumulation": _Accumulation(accelerator)}
        self._own |= {"rng": RandomState()} if is_root else {}
        self._gradients: dict[int, Gradients] = {}

    def parts(self) -> dict[str, object]:
        """Return the accelerator's objects that the user has not named, by generated name.

        The names are `model`, `model_1`, `optimizer` and so on, and skip any that the user has
        taken.
        """
        accelerator = self._accelerator
        by_kind = private.prepared(accelerator)
        by_kind["scaler"] = [] if accelerator.scaler is None else [accelerator.scaler]
        found: dict[str, object] = {}
        names = {live_objects.identity(obj): name for name, obj in self._named.items()}
        kinds = {type(obj) for obj in self._named.values()}
        by_kind |= {name: [obj] for name, obj in self._own.items() if type(obj) not in kinds}
        for kind, of_kind in by_kind.items():
            for obj in of_kind:
                if live_objects.identity(obj) not in names:
                    names[live_objects.identity(obj)] = name = self._free_name(kind, found)
                    found[name] = obj
        if self._is_root and Gradients not in kinds:
            # Without accumulation, the optimizer has already used any gradients that a save sees.
            for model in by_kind["model"] if accelerator.gradient_accumulation_steps > 1 else ():
                name = self._free_name(f"{names[live_objects.identity(model)]}_gradients", found)
                found[name] = self._gradients.setdefault(id(model), Gradients(model))
        return found

    def _free_name(self, kind: str, taken: dict[str, object]) -> str:
        names = (f"{kind}_{number}" if number else kind for number in itertools.count())
        return next(name for name in names if name not in taken and name not in self._named)


class _PreparedAdapter(ContainerAdapter):
    def children(self, obj: Any) -> dict[Any, Any]:
        return dict(obj.parts())

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        """Do nothing, because all children are restored in place."""


class _AcceleratorAdapter(_PreparedAdapter):
    """Tracks an `Accelerator` that is passed by name, as to a `Run`."""

    def resolve(self, obj: Any) -> tuple[ContainerAdapter, object]:
        private.check(obj)
        refuse_unsupported(obj)
        return self, obj

    def children(self, obj: Any) -> dict[Any, Any]:
        return _Prepared(obj, {}, is_root=False).parts()


register_adapter(_Prepared, _PreparedAdapter())
register_adapter(accelerate.Accelerator, _AcceleratorAdapter())


def _find_untracked(
    accelerator: Any, examined: set[int], tracked: Iterable[object]
) -> list[DeferredWarning]:
    """Return a warning for each prepared loader that is being iterated, and is not tracked.

    `examined` has the numbers of the loaders that need no further look, and is added to.
    """
    wrapped = {id(obj.iterable) for obj in tracked if isinstance(obj, ResumableLoader)}
    begun = set(map(id, accelerator.gradient_state.dataloader_references)) - wrapped
    loaders, found = private.loaders(accelerator), []
    for number, loader in enumerate(loaders, 1):
        if id(loader) not in begun or number in examined:
            continue
        examined.add(number)
        if _has_open_iterator(loader):
            message = (
                f"Prepared loader {number} of {len(loaders)}, over a "
                f"{type(loader.dataset).__name__}, is not tracked, so a resumed run would "
                "repeat or miss samples. Wrap it as data = keepstep.ResumableLoader(loader), "
                "loop over that, and track it as in checkpoint(accelerator, data=data)."
            )
            found.append(DeferredWarning("untracked-data", message))
    return found


def _has_open_iterator(loader: object) -> bool:
    """Whether a loop over a prepared loader is in progress. This searches the heap, and is slow.

    accelerate still lists a loader as running after a `break`, or after `next(iter(loader))`.
    """
    return any(
        inspect.isgenerator(holder) and holder.__name__ == "__iter__"
        for holder in gc.get_referrers(loader)
    )
