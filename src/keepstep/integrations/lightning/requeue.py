"""Holding SLURM's signal back until a step has ended. Lightning would save wherever it comes."""

import signal
import threading
from typing import Any

from keepstep.integrations.lightning import private


class HeldSignal:
    """Stands in for Lightning's handler of the signal to save and requeue, if it has one."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._has_come = trainer, False
        self._handler: Any = None
        self._number = number = private.requeue_signal(trainer)
        is_main = threading.current_thread() is threading.main_thread()
        if number is not None and is_main and callable(signal.getsignal(number)):
            # When the fit ends, Lightning puts back the handler from before its own.
            self._handler = signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self._has_come = True

    def pass_on(self) -> None:
        """On all ranks: call Lightning's handler, if any rank has had the signal."""
        if self._handler is None:
            return
        if self._trainer.strategy.reduce_boolean_decision(self._has_come, all=False):
            self._has_come = False
            self._handler(self._number, None)
