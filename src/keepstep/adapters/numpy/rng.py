"""NumPy's random generators, old and new."""

import sys
from typing import Any

import numpy as np

from keepstep.adapters.numpy.private import TwisterState
from keepstep.graph.adapter import CreatesFromState, RandomGenerator
from keepstep.manifest import ranks
from keepstep.runtime.errors import UnsupportedError

_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_SEED_SEQUENCE = "seed_sequence"
_SEQUENCE_FIELDS = ("entropy", "spawn_key", "pool_size", "n_children_spawned")
# Mixing a pool takes quadratic time. NumPy's documentation suggests 4 or 8 words.
_LARGEST_POOL = 4096


class _RandomAdapter(CreatesFromState):
    """For the class of `numpy.random` that its `name` ends with."""

    holds_user_arrays = False

    def serves(self, cls: type) -> bool:
        """Whether this adapter is for the class."""
        module = sys.modules.get("numpy.random")
        return module is not None and issubclass(cls, getattr(module, self.name.partition(".")[2]))


class SeedSequenceAdapter(_RandomAdapter):
    """`numpy.random.SeedSequence`, which counts its children so that `spawn` gives new streams."""

    name = "numpy.SeedSequence"

    def get_state(self, obj: Any) -> Any:
        # The entropy may be a number, or any sequence of them.
        entropy = np.array(obj.entropy, object).tolist()
        return {name: getattr(obj, name) for name in _SEQUENCE_FIELDS} | {"entropy": entropy}

    def set_state(self, obj: Any, state: Any) -> None:
        np.random.SeedSequence.__init__(
            obj, **_checked_sequence(state)
        )  # Its fields are read-only.

    def scope(self, obj: Any) -> str:
        return ranks.STREAM

    def create(self, state: Any) -> Any:
        return np.random.SeedSequence(**_checked_sequence(state))


class BitGeneratorAdapter(_RandomAdapter, RandomGenerator):
    """A source of random bits. The other two kinds of generator are built around one."""

    name = "numpy.BitGenerator"

    def bits(self, obj: Any) -> Any:
        """The bit generator of an object."""
        return obj

    def get_state(self, obj: Any) -> Any:
        bits = self.bits(obj)
        return bits.state | _seed_sequence_of(bits)

    def set_state(self, obj: Any, state: Any) -> None:
        bits, state = self.bits(obj), dict(_checked(state))
        if (saved := state.pop(_SEED_SEQUENCE, None)) is not None:
            _set_seed_sequence(bits, saved)
        bits.state = state

    def signature(self, obj: Any) -> str:
        return f"{self.name}({self.get_state(obj)['bit_generator']})"

    def reseed(self, obj: Any, seed: int) -> None:
        state = self.get_state(obj)
        fresh = _BITS.get_state(_bit_generator(state, seed))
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

    def bits(self, obj: Any) -> Any:
        return obj.bit_generator


class RandomStateAdapter(BitGeneratorAdapter):
    """`numpy.random.RandomState`."""

    name = "numpy.RandomState"

    def get_state(self, obj: Any) -> Any:
        return obj.get_state(legacy=False)

    def set_state(self, obj: Any, state: Any) -> None:
        obj.set_state(_checked(state))


_BITS, _SEQUENCES = BitGeneratorAdapter(), SeedSequenceAdapter()
ADAPTERS = (_BITS, _SEQUENCES, GeneratorAdapter(), RandomStateAdapter())


def _global_bits() -> Any:
    return np.random.get_bit_generator()  # type: ignore[attr-defined]


def _seed_sequence_of(bits: Any) -> dict[str, Any]:
    """The entry of a state for the seed sequence. A generator without one cannot spawn."""
    has_one = isinstance(bits.seed_seq, np.random.SeedSequence)
    return {_SEED_SEQUENCE: _SEQUENCES.get_state(bits.seed_seq)} if has_one else {}


def _set_seed_sequence(bits: Any, saved: dict[str, Any]) -> None:
    live = bits.seed_seq
    is_same_seed = isinstance(live, np.random.SeedSequence) and np.array_equal(
        live.pool, _SEQUENCES.create(saved).pool
    )
    if is_same_seed:  # The program may spawn from that object too.
        _SEQUENCES.set_state(live, saved)
    else:  # Other generators may share the live one, and `seed_seq` is read-only.
        stock: Any = next((c for c in type(bits).__mro__ if c.__name__ in _ALGORITHMS), type(bits))
        stock.__init__(bits, _SEQUENCES.create(saved))


def _checked(state: Any) -> Any:
    # NumPy takes these two positions on trust, and would read outside its buffers.
    inner = state["state"]
    if not (0 <= inner.get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("The generator's position is out of range.")
    return state


def _checked_sequence(state: Any) -> dict[str, Any]:
    if state["pool_size"] > _LARGEST_POOL:
        raise ValueError("The seed sequence's pool is too large.")
    return {name: state[name] for name in _SEQUENCE_FIELDS}


def _bit_generator(state: Any, seed: int) -> Any:
    name = state["bit_generator"]
    if name not in _ALGORITHMS:
        raise UnsupportedError(f"Cannot make a {name} generator. Restore into a live one.")
    return getattr(np.random, name)(seed)


class GlobalRandom:
    """The generator behind the functions of `numpy.random`. See `GlobalGenerator`."""

    def get_state(self) -> Any:
        # `numpy.random.seed` drops the usual generator's sequence, so no program spawns from it.
        bits, state = _global_bits(), np.random.get_state(legacy=False)
        return state if type(bits) is np.random.MT19937 else state | _seed_sequence_of(bits)

    def set_state(self, state: Any) -> None:
        np.random.set_state(_checked(state))
        if _SEED_SEQUENCE in state:
            _set_seed_sequence(_global_bits(), state[_SEED_SEQUENCE])
            np.random.set_state(state)

    def draw(self) -> int:
        return int(np.random.randint(2**63 - 1, dtype=np.int64))

    def seed(self, seed: int) -> None:
        np.random.seed([seed & 0xFFFFFFFF, seed >> 32])

    def host_state(self) -> Any:
        bits = _global_bits()
        return TwisterState.of(bits) if type(bits) is np.random.MT19937 else self.get_state()

    def set_host_state(self, state: Any) -> None:
        if isinstance(state, TwisterState):
            state.put_back()
        else:
            self.set_state(state)
