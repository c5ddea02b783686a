"""Tracking what an `Accelerator` holds, and telling of what it holds that is not tracked."""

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
    list_objects,
    register_adapter,
)
from keepstep.expert import Capture, listed, registry, require, samplers_of, saves_of, warn
from keepstep.integrations.accelerate import private

accelerate = require("accelerate", "accelerate")


def checkpoint(accelerator: Any, **named: Any) -> Checkpoint:
    """Track all that an accelerator prepares or has registered, now or later.

    They are saved as `model`, `model_1`, `optimizer`, `scheduler`, `registered` and so on, in the
    order they came. So are the scaler, the global generators, and the count and the gradients of
    an accumulation that is under way.

    Args:
        accelerator: An `accelerate.Accelerator`.
        **named: More objects to track, as for `Checkpoint`. A prepared one that is given here is
            saved under this name, and no longer depends on its place in the order.

    Raises:
        UnsupportedError: It uses DeepSpeed, Megatron-LM, XLA or the first version of FSDP.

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
    omissions = _Omissions(accelerator)
    omissions.look_at(list_objects(ckpt).values())
    omissions.tell()
    saves_of(ckpt).inspectors.append(omissions)
    return ckpt


def refuse_unsupported(accelerator: Any) -> None:
    """Raise if an accelerator keeps the state where keepstep cannot reach it."""
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA") or (kind == "FSDP" and not accelerator.is_fsdp2):
        raise UnsupportedError(
            f"keepstep cannot save a run that uses {'FSDP1' if kind == 'FSDP' else kind}, which "
            "keeps its state in a way of its own. Use DDP or FSDP2, or that library's checkpoints."
        )


class _Accumulation:
    """An accelerator's count of batches."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        return private.accumulation(self._accelerator)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        private.set_accumulation(self._accelerator, state)


class _Prepared:
    """The root of the checkpoint. It asks the accelerator anew each time."""

    def __init__(self, accelerator: Any, named: dict[str, Any]) -> None:
        self._accelerator, self._named = accelerator, named
        self._own = {"accumulation": _Accumulation(accelerator), "rng": RandomState()}
        self._gradients: dict[int, Gradients] = {}

    def parts(self) -> dict[str, Any]:
        """What the user has not named, each under the first name of its kind that is free."""
        accelerator = self._accelerator
        by_kind = private.prepared(accelerator)
        by_kind["scaler"] = [] if accelerator.scaler is None else [accelerator.scaler]
        found: dict[str, Any] = {}
        names = {_identity(obj): name for name, obj in self._named.items()}
        kinds = {type(obj) for obj in self._named.values()}
        by_kind |= {name: [obj] for name, obj in self._own.items() if type(obj) not in kinds}
        for kind, objects in by_kind.items():
            for obj in objects:
                if _identity(obj) not in names:
                    names[_identity(obj)] = name = self._free_name(kind, found)
                    found[name] = obj
        if Gradients not in kinds:
            # Without accumulation, gradients at a save are those that a step has already used.
            for model in by_kind["model"] if accelerator.gradient_accumulation_steps > 1 else ():
                name = self._free_name(f"{names[_identity(model)]}_gradients", found)
                found[name] = self._gradients.setdefault(id(model), Gradients(model))
        return found

    def _free_name(self, kind: str, taken: dict[str, Any]) -> str:
        names = (f"{kind}_{number}" if number else kind for number in itertools.count())
        return next(name for name in names if name not in taken and name not in self._named)


def _identity(obj: object) -> int:
    """The same for an object and for the wrappers around it."""
    return id(registry.resolve(obj, "")[1] if registry.knows(type(obj)) else obj)


class _PreparedAdapter(ContainerAdapter):
    def children(self, obj: Any) -> dict[Any, Any]:
        return dict(obj.parts())

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        """All its parts are restored in place."""


register_adapter(_Prepared, _PreparedAdapter())


class _Omissions:
    """Warns, once each, of what an accelerator has that a checkpoint would lack."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._found: dict[object, str] = {}
        self._told: set[object] = set()

    def look(self, capture: Capture) -> None:
        self.look_at(holder.obj for holder in capture.holders)

    def look_at(self, tracked: Iterable[object]) -> None:
        """Compare the accelerator's loaders and hooks with the objects that are tracked."""
        wrapped = {id(obj.iterable) for obj in tracked if isinstance(obj, ResumableLoader)}
        loaders = private.loaders(self._accelerator)
        under_way = self._accelerator.gradient_state.dataloader_references
        for number, loader in enumerate(loaders, 1):
            # Beside one that is tracked, a loader that runs in order is taken to be for evaluation.
            trains = not wrapped or _shuffles(loader) or any(loader is one for one in under_way)
            if trains and id(loader) not in wrapped:
                self._found[number] = (
                    f"Prepared loader {number} of {len(loaders)}, over a "
                    f"{type(loader.dataset).__name__}, is not tracked, so a resumed run would "
                    "repeat or miss samples. Wrap it as data = keepstep.ResumableLoader(loader), "
                    "loop over that, and track it as in checkpoint(accelerator, data=data)."
                )
        if hooks := private.save_hooks(self._accelerator):
            names = [getattr(hook, "__name__", type(hook).__name__) for hook in hooks]
            self._found["hooks"] = (
                f"keepstep does not call the hooks of save_state ({listed(names)}). Track what "
                "they save, as in checkpoint(accelerator, ema=ema), and do not register them."
            )

    def tell(self) -> None:
        found, self._found = self._found, {}
        for cause, message in found.items():
            if cause not in self._told:
                self._told.add(cause)
                warn("bypassed-hook" if cause == "hooks" else "untracked-data", message)


def _shuffles(loader: Any) -> bool:
    return any("Random" in type(sampler).__name__ for sampler in samplers_of(loader))
