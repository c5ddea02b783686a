"""Saving and restoring the global RNG states for a manager that tracks no `RandomState`.

The states are stored outside the checkpoint's keys, so only a manager's resume ever sees them.
"""

import sys
from contextlib import suppress

from keepstep import job
from keepstep.checkpoint.saves import HarmlessArgument, Saves
from keepstep.data import seeding
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph.capture import Capture
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.manifest import rng_record
from keepstep.manifest.rng_record import RngRecord
from keepstep.manifest.saved import ROOT
from keepstep.manifest.schema import NodeRef
from keepstep.match.rules import Rules
from keepstep.options import CheckpointOptions
from keepstep.runtime import log
from keepstep.runtime.warnings import WarningScope


def store(saves: Saves, options: CheckpointOptions | None, capture: Capture) -> None:
    """Store this process's RNG states in a save's graph, unless the save already has them."""
    if saves.trainer_saves_rngs or type(capture.root) is not NodeRef:
        return
    if ReadOnlyCapture(capture).random_state_path() is not None:
        return
    everyone = job.all_ranks(None)
    rank = None if job.world_of(options).size == everyone.size else everyone.rank
    rng_record.store(RngRecord(live_states(), rank), capture.nodes[capture.root.index])


def saved_states(stored: OpenCheckpoint, rules: Rules) -> dict[str, object]:
    """Return the states that a checkpoint has for this rank, unless `keep_live=` covers them."""
    record = rng_record.read(stored.graph.node(stored.graph.at(ROOT)))
    if record is None or rules.kept.covering(rng_record.NAME):
        return {}
    source = stored.rank_view.source if stored.rank_view else 0
    # With another rank's state, two ranks would draw the same numbers.
    owner = source if record.rank is None else record.rank
    return record.states if owner == job.all_ranks(None).rank else {}


def resume(saves: Saves) -> None:
    """Set the RNGs of the imported libraries to their states in the last restored checkpoint.

    If an RNG rejects its saved state, all RNGs keep their live states.
    """
    if saves.trainer_saves_rngs or saves.restored is None or not saves.restored.rng_states:
        return
    saved, generators, live = saves.restored.rng_states, seeding.global_rngs(), live_states()
    # An RNG that does not exist yet has no state to go back to, so those are set last.
    names = sorted((name for name in generators if name in saved), key=lambda n: n not in live)
    # The script has not asked for these states, and may never draw on the devices that are gone.
    with WarningScope(HarmlessArgument("device-count-changed")).active():
        try:
            for name in names:
                generators[name].set_state(saved[name])
        except Exception as error:  # Each library raises its own errors for an invalid state.
            for name, state in live.items():
                generators[name].set_state(state)
            log.notice(
                f"The global RNG states in {saves.restored.path} cannot be loaded ({error!r}), so "
                "the RNGs keep their live states."
            )


def live_states() -> dict[str, object]:
    """Return the state of each global RNG that exists, without creating any."""
    states = {}
    for name, generator in seeding.global_rngs().items():
        if name == "numpy" and "numpy.random" not in sys.modules:  # NumPy imports it on first use.
            continue
        # A state that cannot be read, as in TensorFlow's graph mode, must not fail the save.
        with suppress(Exception):
            if (state := generator.get_state()) is not None:
                states[name] = state
    return states
