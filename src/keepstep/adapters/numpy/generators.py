"""NumPy's random generators, old and new."""

import sys
from typing import Any

import numpy as np

from keepstep.errors import UnsupportedError
from keepstep.graph.adapter import StateAdapter

_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class BitGeneratorAdapter(StateAdapter):
    """A source of random bits. The other two kinds of generator are built around one."""

    name, generator, holds_user_arrays = "numpy.BitGenerator", True, False

    def serves(self, cls: type) -> bool:
        """Whether this adapter is for the class."""
        module = sys.modules.get("numpy.random")
        return module is not None and issubclass(cls, getattr(module, self.name.partition(".")[2]))

    def get_state(self, obj: Any) -> Any:
        return obj.state

    def set_state(self, obj: Any, state: Any) -> None:
        obj.state = _checked(state)

    def signature(self, obj: Any) -> str:
        return f"{self.name}({self.get_state(obj)['bit_generator']})"

    def reseed(self, obj: Any, seed: int) -> None:
        state = self.get_state(obj)
        fresh = _bit_generator(state, seed).state
        self.set_state(obj, fresh | {key: 0 for key in ("has_gauss", "gauss") if key in state})

    def create(self, state: Any) -> Any:
        bits = _bit_generator(state, 0)
        cls = getattr(np.random, self.name.partition(".")[2])
        new = bits if isinstance(bits, cls) else cls(bits)
        self.set_state(new, state)
        return new


class GeneratorAdapter(BitGeneratorAdapter):
    """`numpy.random.Generator`."""

    name = "numpy.Generator"

    def get_state(self, obj: Any) -> Any:
        return obj.bit_generator.state

    def set_state(self, obj: Any, state: Any) -> None:
        obj.bit_generator.state = _checked(state)


class RandomStateAdapter(BitGeneratorAdapter):
    """`numpy.random.RandomState`."""

    name = "numpy.RandomState"

    def get_state(self, obj: Any) -> Any:
        return obj.get_state(legacy=False)

    def set_state(self, obj: Any, state: Any) -> None:
        obj.set_state(_checked(state))


ADAPTERS = (BitGeneratorAdapter(), GeneratorAdapter(), RandomStateAdapter())


def _checked(state: Any) -> Any:
    # NumPy takes these two positions on trust, and would read outside its buffers.
    inner = state["state"]
    if not (0 <= inner.get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("The generator's position is out of range.")
    return state


def _bit_generator(state: Any, seed: int) -> Any:
    name = state["bit_generator"]
    if name not in _ALGORITHMS:
        raise UnsupportedError(f"Cannot make a {name} generator. Restore into a live one.")
    return getattr(np.random, name)(seed)


class GlobalRandom:
    """The generator behind the functions of `numpy.random`. See `GlobalGenerator`."""

    def get_state(self) -> Any:
        return np.random.get_state(legacy=False)

    def set_state(self, state: Any) -> None:
        np.random.set_state(_checked(state))

    def draw(self) -> int:
        return int(np.random.randint(2**63 - 1, dtype=np.int64))

    def seed(self, seed: int) -> None:
        np.random.seed([seed & 0xFFFFFFFF, seed >> 32])

    host_state = get_state
    set_host_state = set_state
