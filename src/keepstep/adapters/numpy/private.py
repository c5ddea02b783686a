"""Every use of NumPy's private API. `tests/data/test_seeding.py` fails if it changes."""

import ctypes
import struct
from typing import Any, NamedTuple

import numpy as np

# The C struct of a Mersenne Twister: 624 words, and the current position among them.
_TWISTER = struct.Struct("625I")


class TwisterState(NamedTuple):
    """The state of the usual global generator, as bytes.

    NumPy copies its 624 words one by one, which would cost a loader 0.2 ms for each batch. Their
    layout is private, and `tests/data/test_seeding.py` pins it.

    Attributes:
        gauss: The second of a pair of normal numbers, if only the first has been handed out.
    """

    bits: Any
    memory: bytes
    gauss: float | None

    @classmethod
    def of(cls, bits: Any) -> "TwisterState":
        address = bits.ctypes.state_address
        memory = ctypes.string_at(address, _TWISTER.size)
        drawn = np.random.standard_normal()  # It takes no new words if it has one waiting.
        was_waiting = memory == ctypes.string_at(address, _TWISTER.size)
        state = cls(bits, memory, drawn if was_waiting else None)
        state.put_back()
        return state

    def put_back(self) -> None:
        # This also drops any number that is waiting.
        np.random.set_bit_generator(self.bits)  # type: ignore[attr-defined]
        if self.gauss is None:
            ctypes.memmove(self.bits.ctypes.state_address, self.memory, _TWISTER.size)
        else:
            *words, position = _TWISTER.unpack(self.memory)
            np.random.set_state(("MT19937", words, position, 1, self.gauss))  # type: ignore[arg-type]
