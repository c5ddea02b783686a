"""Noticing callbacks that draw from the same global generator as the input of `fit`."""

from typing import Any

from keepstep.expert import listed, warn
from keepstep.integrations.keras import inputs, private, progress


def watched(model: Any, callbacks: list[Any], names: set[str]) -> list[Any]:
    """The callbacks, between two that warn at the epoch's end if they draw from these generators.

    Only the last batch counts, since until then the thread that loads the input draws too.
    """
    states: dict[str, dict[str, Any]] = {}

    def note_before(batch: int, logs: Any = None) -> None:
        states["before"] = progress.generators()

    def note_after(batch: int, logs: Any = None) -> None:
        states["after"] = progress.generators()

    def tell(epoch: int, logs: Any = None) -> None:
        if states and (shared := names & progress.moved(states["before"], states["after"])):
            warn(
                "shared-rng",
                f"A callback and the input both draw from the global generator of "
                f"{listed(sorted(shared))}, so this fit did not resume exactly within epoch "
                f"{epoch}. Give that callback a generator of its own, and a state_dict and "
                "load_state_dict that keep it. If the draws do not matter, pass "
                f"harmless={inputs.PATH!r} to CheckpointManagerCallback.",
            )

    callback_of = private.package_of(model).callbacks.LambdaCallback
    first = callback_of(on_train_batch_end=note_before)
    last = callback_of(on_train_batch_end=note_after, on_epoch_end=tell)
    return [first, *callbacks, last]
