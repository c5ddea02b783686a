"""The state of TRL's trainers and of layer-wise optimizers, which a `Trainer` does not hand out.

This uses private attributes of TRL. `tests/trainers/test_built_on_trainer.py` fails if they change.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from keepstep import Attributes
from keepstep.integrations.common import live_objects
from keepstep.integrations.common.overriding import shadowed
from keepstep.runtime.errors import require

optimization = require("transformers.optimization", "transformers")

# The entry that holds each rank's own completions, which later steps train on again.
GENERATIONS = "generations"
_BUFFERS = ("_step", "_buffered_inputs")
_ENTROPY = ("entropy_coef", "_last_world_entropy")


def state_of(trainer: Any) -> dict[str, object]:
    """Return the objects to track, by name, except for those in `trainer.tracked`."""
    # A reference model that is never updated comes from the script, and is not worth its size.
    is_synced = getattr(trainer.args, "sync_ref_model", False)
    wanted = {
        "reference": ("ref_model",) if is_synced else (),
        GENERATIONS: _BUFFERS if hasattr(trainer, _BUFFERS[1]) else (),
        "entropy": _ENTROPY if getattr(trainer, "use_adaptive_entropy", False) else (),
    }
    found: dict[str, object] = {}
    for entry, names in wanted.items():
        if left := [n for n in names if hasattr(trainer, n) and not _is_tracked(trainer, n)]:
            found[f"trl_{entry}" if entry in trainer.tracked else entry] = Attributes(
                trainer, *left
            )
    return found


def needless(trainer: Any) -> list[str]:
    """Return the entries that a restored trainer can do without, as if its checkpoint had them."""
    args = trainer.args
    reused_for = (getattr(args, "steps_per_generation", 0) or 1) * getattr(
        args, "num_iterations", 1
    )
    batches = trainer.state.global_step * args.gradient_accumulation_steps
    return [] if batches % reused_for else [GENERATIONS]


def saving(trainer: Any) -> AbstractContextManager[None]:
    """Return a context in which GRPO writes no file of its own into a checkpoint's folder."""
    is_adaptive = getattr(trainer, "use_adaptive_entropy", False)
    return shadowed(trainer, use_adaptive_entropy=False) if is_adaptive else nullcontext()


@contextmanager
def recording_layer_schedulers() -> Iterator[list[Any]]:
    """Collect the scheduler of each layer's optimizer. Only gradient hooks refer to them later."""
    create, created = optimization.get_scheduler, []

    def get_scheduler(*args: object, **kwargs: object) -> object:
        created.append(create(*args, **kwargs))
        return created[-1]

    # `Trainer` has imported the function by name, so this sees only its calls to itself.
    with shadowed(optimization, get_scheduler=get_scheduler):
        yield created


def layerwise_state(optimizer: object, schedulers: list[Any]) -> dict[str, object]:
    """Return the objects to track for an optimizer such as `galore_adamw_layerwise`, by name."""
    inner = getattr(optimizer, "optimizer", optimizer)  # accelerate has wrapped it.
    if not (by_weight := getattr(inner, "optimizer_dict", None)):
        return {}
    return {"layerwise": {"optimizers": list(by_weight.values()), "schedulers": schedulers}}


def _is_tracked(trainer: Any, name: str) -> bool:
    value = getattr(trainer, name)
    return any(
        one.obj is trainer and name in one.names
        if isinstance(one, Attributes)
        else live_objects.has_state_dict(value)
        and live_objects.identity(one) == live_objects.identity(value)
        for one in trainer.tracked.values()
    )
