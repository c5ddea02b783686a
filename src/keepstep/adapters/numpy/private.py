"""Every use of NumPy's private API. `tests/data/test_seeding.py` fails if it changes."""

import ctypes
import struct
from typing import NamedTuple

import numpy as np

# The C struct of a Mersenne Twister: 624 words, and the current position among them.
_TWISTER = struct.Struct("625I")


class TwisterState(NamedTuple):
    """A snapshot of the default global bit generator, copied straight from its C struct.

    `numpy.random.get_state` copies the 624 words one by one, which would cost a data loader 0.2 ms
    for each batch.

    Attributes:
        gauss: NumPy generates normal numbers in pairs. This is the cached second one, if any.
    """

    bits: "np.random.MT19937"
    memory: bytes
    gauss: float | None

    @classmethod
    def of(cls, bits: "np.random.MT19937") -> "TwisterState":
        """Take a snapshot of the global RNG, whose bit generator is `bits`."""
        address = bits.ctypes.state_address
        memory = ctypes.string_at(address, _TWISTER.size)
        # If a normal number is cached, drawing one leaves the struct as it is.
        drawn = np.random.standard_normal()
        was_cached = memory == ctypes.string_at(address, _TWISTER.size)
        state = cls(bits, memory, drawn if was_cached else None)
        state.put_back()
        return state

    def put_back(self) -> None:
        """Set the global RNG to this snapshot."""
        # This also clears the cached normal number.
        np.random.set_bit_generator(self.bits)  # type: ignore[attr-defined]
        if self.gauss is None:
            ctypes.memmove(self.bits.ctypes.state_address, self.memory, _TWISTER.size)
        else:
            *words, position = _TWISTER.unpack(self.memory)
            np.random.set_state(("MT19937", words, position, 1, self.gauss))  # type: ignore[arg-type]
