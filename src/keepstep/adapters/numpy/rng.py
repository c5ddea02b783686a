"""Adapters for NumPy's RNGs: `Generator`, the legacy `RandomState`, and the global RNG."""

import sys
from typing import Any, Generic, TypeVar

import numpy as np

from keepstep.adapters.numpy.private import TwisterState
from keepstep.graph.adapter import RandomGenerator, StateAdapter
from keepstep.manifest import ranks
from keepstep.runtime.errors import UnsupportedError

_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_SEED_SEQUENCE = "seed_sequence"
_SEQUENCE_FIELDS = ("entropy", "spawn_key", "pool_size", "n_children_spawned")
# Mixing a pool takes quadratic time, so its size is limited. NumPy suggests 4 or 8 words.
_LARGEST_POOL = 4096

# NumPy's own state dict, whose keys depend on the algorithm.
State = dict[str, Any]
R = TypeVar("R")


class _RandomAdapter(StateAdapter):
    """The base of these adapters. `name` says which `numpy.random` class an adapter handles."""

    holds_user_arrays = False

    def serves(self, cls: type) -> bool:
        """Whether this adapter handles a class."""
        module = sys.modules.get("numpy.random")
        return module is not None and issubclass(cls, getattr(module, self.name.partition(".")[2]))


class SeedSequenceAdapter(_RandomAdapter):
    """Handles `SeedSequence`, which counts its children so that `spawn` returns new streams."""

    name = "numpy.SeedSequence"

    def get_state(self, obj: "np.random.SeedSequence") -> State:
        # The entropy may be a number, or any sequence of them.
        entropy = np.array(obj.entropy, object).tolist()
        return {name: getattr(obj, name) for name in _SEQUENCE_FIELDS} | {"entropy": entropy}

    def set_state(self, obj: "np.random.SeedSequence", state: State) -> None:
        # The fields are read-only, so the object is initialized again.
        np.random.SeedSequence.__init__(obj, **_checked_sequence(state))

    def scope(self, obj: "np.random.SeedSequence") -> str:
        return ranks.STREAM

    def create(self, state: State) -> "np.random.SeedSequence":
        return np.random.SeedSequence(**_checked_sequence(state))


class _BitsAdapter(_RandomAdapter, RandomGenerator, Generic[R]):
    """The base for a bit generator, and for the two RNG classes that are built around one."""

    def signature(self, obj: R) -> str:
        return f"{self.name}({self.get_state(obj)['bit_generator']})"

    def reseed(self, obj: R, seed: int) -> None:
        state = self.get_state(obj)
        fresh = _BITS.get_state(_bit_generator(state, seed))
        self.set_state(obj, fresh | {key: 0 for key in ("has_gauss", "gauss") if key in state})

    def create(self, state: State) -> object:
        bits = _bit_generator(state, 0)
        cls = getattr(np.random, self.name.partition(".")[2])
        new = bits if isinstance(bits, cls) else cls(bits)
        self.set_state(new, state)
        return new


class BitGeneratorAdapter(_BitsAdapter["np.random.BitGenerator"]):
    """Handles `numpy.random.BitGenerator`."""

    name = "numpy.BitGenerator"

    def get_state(self, obj: "np.random.BitGenerator") -> State:
        return dict(obj.state) | _seed_sequence_of(obj)

    def set_state(self, obj: "np.random.BitGenerator", state: State) -> None:
        state = dict(_checked(state))
        if (saved := state.pop(_SEED_SEQUENCE, None)) is not None:
            _set_seed_sequence(obj, saved)
        obj.state = state


class GeneratorAdapter(_BitsAdapter["np.random.Generator"]):
    """Handles `numpy.random.Generator`."""

    name = "numpy.Generator"

    def get_state(self, obj: "np.random.Generator") -> State:
        return _BITS.get_state(obj.bit_generator)

    def set_state(self, obj: "np.random.Generator", state: State) -> None:
        _BITS.set_state(obj.bit_generator, state)


class RandomStateAdapter(_BitsAdapter["np.random.RandomState"]):
    """Handles the legacy `numpy.random.RandomState`."""

    name = "numpy.RandomState"

    def get_state(self, obj: "np.random.RandomState") -> State:
        return obj.get_state(legacy=False)

    def set_state(self, obj: "np.random.RandomState", state: State) -> None:
        obj.set_state(_checked(state))


_BITS, _SEQUENCES = BitGeneratorAdapter(), SeedSequenceAdapter()
ADAPTERS = (_BITS, _SEQUENCES, GeneratorAdapter(), RandomStateAdapter())


def _global_bits() -> "np.random.BitGenerator":
    return np.random.get_bit_generator()  # type: ignore[attr-defined]


def _seed_sequence_of(bits: "np.random.BitGenerator") -> State:
    """Return a bit generator's seed sequence as a one-item state dict, or `{}` if it has none."""
    if not isinstance(bits.seed_seq, np.random.SeedSequence):
        return {}
    return {_SEED_SEQUENCE: _SEQUENCES.get_state(bits.seed_seq)}


def _set_seed_sequence(bits: "np.random.BitGenerator", saved: State) -> None:
    live = bits.seed_seq
    if isinstance(live, np.random.SeedSequence) and np.array_equal(
        live.pool, _SEQUENCES.create(saved).pool
    ):
        # The seed is the same. The program may also spawn from this object, so it is kept.
        _SEQUENCES.set_state(live, saved)
    else:  # Other RNGs may share the live sequence, so replace it. `seed_seq` is read-only.
        algorithm: Any = next(
            (c for c in type(bits).__mro__ if c.__name__ in _ALGORITHMS), type(bits)
        )
        algorithm.__init__(bits, _SEQUENCES.create(saved))


def _checked(state: State) -> State:
    # NumPy does not validate these two positions, and would read outside its buffers.
    inner = state["state"]
    if not (0 <= inner.get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("The generator's position is out of range.")
    return state


def _checked_sequence(state: State) -> State:
    if state["pool_size"] > _LARGEST_POOL:
        raise ValueError("The seed sequence's pool is too large.")
    return {name: state[name] for name in _SEQUENCE_FIELDS}


def _bit_generator(state: State, seed: int) -> "np.random.BitGenerator":
    name = state["bit_generator"]
    if name not in _ALGORITHMS:
        raise UnsupportedError(f"Cannot create a {name} generator. Restore into a live one.")
    bits: np.random.BitGenerator = getattr(np.random, name)(seed)
    return bits


class GlobalRandom:
    """The RNG behind the functions of `numpy.random`. It implements `GlobalGenerator`."""

    def get_state(self) -> State:
        # `numpy.random.seed` discards the default bit generator's seed sequence, so no program
        # spawns from that one.
        bits, state = _global_bits(), np.random.get_state(legacy=False)
        return state if type(bits) is np.random.MT19937 else state | _seed_sequence_of(bits)

    def set_state(self, state: State) -> None:
        np.random.set_state(_checked(state))
        if _SEED_SEQUENCE in state:
            _set_seed_sequence(_global_bits(), state[_SEED_SEQUENCE])
            np.random.set_state(state)

    def draw(self) -> int:
        return int(np.random.randint(2**63 - 1, dtype=np.int64))

    def seed(self, seed: int) -> None:
        np.random.seed([seed & 0xFFFFFFFF, seed >> 32])

    def seeded_state(self) -> TwisterState | State:
        bits = _global_bits()
        return TwisterState.of(bits) if type(bits) is np.random.MT19937 else self.get_state()

    def set_seeded_state(self, state: TwisterState | State) -> None:
        if isinstance(state, TwisterState):
            state.put_back()
        else:
            self.set_state(state)
