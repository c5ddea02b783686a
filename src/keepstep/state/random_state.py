"""The global random generators, as one object to track."""

from typing import Any

from keepstep.adapters.python.objects import StateDictAdapter
from keepstep.data import seeding
from keepstep.graph import registry


class RandomState:
    """Stands for the global generators of Python, NumPy, PyTorch, Keras and TensorFlow.

    It holds nothing itself: a save reads the generators, and a restore sets them. Generator
    objects, such as a `torch.Generator`, are tracked under names of their own.

    Examples:
        >>> ckpt = keepstep.Checkpoint(rng=keepstep.RandomState())
        >>> path, drawn = ckpt.write("runs/final"), torch.rand(3)
        >>> status = ckpt.restore(path)
        >>> torch.equal(torch.rand(3), drawn)
        True
    """

    def __repr__(self) -> str:
        return f"<RandomState of {', '.join(seeding.global_generators())}>"

    def state_dict(self) -> dict[str, Any]:
        """The state of each generator. One that does not exist yet is left out."""
        states = {name: g.get_state() for name, g in seeding.global_generators().items()}
        return {name: state for name, state in states.items() if state is not None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Set the generators that the state has."""
        for name in state:
            registry.named(name)  # Loads that framework's support.
        generators = seeding.global_generators()
        for name, saved in state.items():
            generators[name].set_state(saved)


class _RandomStateAdapter(StateDictAdapter):
    name, generator, holds_user_arrays = "RandomState", True, False

    def reseed(self, obj: Any, seed: int) -> None:
        """The global generators are seeded by name."""


registry.add(_RandomStateAdapter(), RandomState)
