"""`RandomState`, which makes the global RNG state trackable."""

from collections.abc import Mapping
from typing import Any

from keepstep.adapters.python.objects import StateDictAdapter
from keepstep.data import seeding
from keepstep.graph import registry
from keepstep.graph.adapter import RandomGenerator


class RandomState:
    """Tracks the global RNG state of Python, NumPy, PyTorch, Keras and TensorFlow.

    The object holds no state itself: a save reads the global RNGs, and a restore sets them. Track
    an RNG object, such as a `torch.Generator`, separately under its own name.

    A manager saves and resumes these states even if this object is not tracked. Track it so that
    `Checkpoint.write`, `Checkpoint.restore` and `rollback` cover them too.

    Examples:
        >>> ckpt = keepstep.Checkpoint(rng=keepstep.RandomState())
        >>> path, drawn = ckpt.write("runs/final"), torch.rand(3)
        >>> status = ckpt.restore(path)
        >>> torch.equal(torch.rand(3), drawn)
        True
    """

    def __repr__(self) -> str:
        return f"<RandomState of {', '.join(seeding.global_rngs())}>"

    def state_dict(self) -> dict[str, Any]:
        """The state of each global RNG. An RNG that has not been created yet is omitted."""
        states = {name: g.get_state() for name, g in seeding.global_rngs().items()}
        return {name: state for name, state in states.items() if state is not None}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Set the state of each global RNG that `state` includes."""
        for name in state:
            registry.named(name)  # This loads that framework's adapters.
        generators = seeding.global_rngs()
        for name, saved in state.items():
            generators[name].set_state(saved)


class _RandomStateAdapter(StateDictAdapter, RandomGenerator):
    name, holds_user_arrays = "RandomState", False
    # A probe compares the global RNGs by itself, whether they are tracked or not.
    is_comparable = False

    def reseed(self, obj: RandomState, seed: int) -> None:
        """Do nothing, because the global RNGs are seeded separately, each by its name."""


registry.add(_RandomStateAdapter(), RandomState)
