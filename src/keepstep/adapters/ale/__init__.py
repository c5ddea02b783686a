"""The adapter for the Atari emulator, `ale_py.ALEInterface`.

With sticky actions, a frame may repeat the previous action, which the emulator's state leaves out
and no call reveals. That action matters only for the frames until the first new one is taken, and
the emulator's RNG tells how many those are. So a save plays those frames, records where they lead,
and goes back. A restore finds an action that leads to the same state.
"""

import re
import struct
from typing import Any

import ale_py
import numpy as np
import xxhash

from keepstep.graph import registry, sample
from keepstep.graph.adapter import StateAdapter
from keepstep.runtime.errors import MismatchError

# How C++ writes a Mersenne Twister: its words, and with GCC's library its position among them.
_WORDS = 624
_TWISTER = re.compile(rb"(?<![0-9 ])[0-9]+(?: [0-9]+){623,624}")
# The state begins with the paddles' positions, and has the MD5 of the game after a few numbers.
_PADDLE, _GAME = struct.Struct("<i"), slice(32, 64)
_PADDLE_SPEED = 23000
_MOST_REPEATS = 200


class EmulatorAdapter(StateAdapter):
    """Handles an `ALEInterface` through `cloneState` and `restoreState`."""

    name, holds_user_arrays = "ale_py.ALEInterface", False

    def get_state(self, obj: Any) -> dict[str, Any]:
        now = _serialized(obj)
        state: dict[str, Any] = {"state": np.frombuffer(now, np.uint8)}
        if not sample.is_comparing.get() and (frames := _repeated_frames(obj, now)):
            later = _play(obj, now, frames)
            obj.restoreState(ale_py.ALEState(now))
            moved = abs(_PADDLE.unpack_from(later)[0] - _PADDLE.unpack_from(now)[0])
            state["sticky"] = {
                "leads_to": xxhash.xxh3_64_hexdigest(later),
                "paddle": moved // frames,
            }
        return state

    def set_state(self, obj: Any, state: dict[str, Any]) -> None:
        saved = np.asarray(state["state"]).tobytes()
        if saved[_GAME] != _serialized(obj)[_GAME]:
            raise MismatchError(
                "The saved Atari state is that of another game. Build the environment as the run "
                "did, or pass its name as keep_live=."
            )
        if "sticky" in state:
            _set_previous_action(obj, saved, state["sticky"])
        obj.restoreState(ale_py.ALEState(saved))


def _serialized(emulator: Any) -> bytes:
    return bytes(emulator.cloneState(include_rng=True).serialize())


def _repeated_frames(emulator: Any, state: bytes) -> int:
    """Return for how many frames from `state` on the previous action is going to be repeated."""
    if not (probability := emulator.getFloat("repeat_action_probability")):
        return 0
    numbers = list(map(int, _TWISTER.findall(state)[-1].split()))
    twister = np.random.MT19937(0)
    key, position = np.array(numbers[:_WORDS], np.uint32), [*numbers, _WORDS][_WORDS]
    twister.state = {
        "bit_generator": "MT19937",
        "state": {"key": key, "pos": min(position, _WORDS)},
    }
    # Each frame draws once for each of the two players.
    draws = twister.random_raw(2 * _MOST_REPEATS)[::2] / 2**32
    return int(np.argmax(draws >= probability))


def _play(
    emulator: Any, state: bytes, frames: int, action: int = 0, strength: float = 1.0
) -> bytes:
    emulator.restoreState(ale_py.ALEState(state))
    for _ in range(frames):
        emulator.act(action, strength)
    return _serialized(emulator)


def _set_previous_action(emulator: Any, state: bytes, sticky: dict[str, Any]) -> None:
    frames = _repeated_frames(emulator, state)
    # A continuous action moves a paddle by a part of its full speed.
    for strength in (1.0, (sticky["paddle"] + 0.5) / _PADDLE_SPEED):
        for action in emulator.getLegalActionSet():
            _play(emulator, state, frames + 1, action, strength)  # The last frame takes the action.
            if xxhash.xxh3_64_hexdigest(_play(emulator, state, frames)) == sticky["leads_to"]:
                return


registry.add(EmulatorAdapter(), ale_py.ALEInterface)
