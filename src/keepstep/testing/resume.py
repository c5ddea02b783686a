"""`check_resume`: a test that a training loop resumes exactly, which explains any failure."""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from keepstep import Checkpoint, RandomState, UnsupportedError
from keepstep.checks.untracked_state.check import UntrackedStateCheck
from keepstep.data import seeding
from keepstep.graph.digest import digest
from keepstep.options import alone
from keepstep.runtime.errors import listed
from keepstep.testing import causes

Built = TypeVar("Built")
# For each step of a run, a digest of each value by its path.
Trace = dict[int, dict[str, str]]


def check_resume(
    build: Callable[[], Built],
    step: Callable[[Built], object],
    *,
    steps: int = 6,
    save_at: int | None = None,
    seed: int = 0,
) -> None:
    """Train without interruption, then again with a save and a restore, and compare every bit.

    Args:
        build: Creates everything from scratch, as your script does when it starts. It returns one
            of: your `Checkpoint`; a tuple, dict or object that holds your `Checkpoint` and the
            things that you do not track; or a dict, all of which is then tracked.
        step: Runs one training step on what `build` returned. Its result is compared too.
        steps: How many steps to run in all.
        save_at: After how many steps to save and resume. By default, half of them.
        seed: Seeds the global RNGs of Python, NumPy and PyTorch's CPU before each `build`. Their
            states are restored at the end. Seed any other RNGs in `build`.

    Raises:
        AssertionError: With the first step and the paths that differ, and the likely cause.

    Examples:
        >>> def build():
        ...     return keepstep.Checkpoint(weights=np.zeros(2), rng=keepstep.RandomState())
        >>> def step(ckpt):
        ...     ckpt.weights += np.random.rand(2)
        >>> keepstep.testing.check_resume(build, step, steps=4)
    """
    save_at = steps // 2 if save_at is None else save_at
    if not 0 <= save_at < steps:
        raise ValueError(f"save_at must leave a step to compare, but it is {save_at} of {steps}.")
    with tempfile.TemporaryDirectory(prefix="keepstep-") as folder:
        trial = _Trial(build, step, steps, save_at, seed, folder)
        unbroken = trial.unbroken()
        if found := _first_difference(unbroken, trial.until_save()):
            raise AssertionError(
                f"Two unbroken runs differ {_where(*found)}\n{causes.UNREPEATABLE}"
            )
        if found := _first_difference(unbroken, trial.resume()):
            untracked, lost_rng_state = trial.untracked_changes, trial.lost_rng_state
            with_rng_state = _first_difference(unbroken, trial.resume(with_rng_state=True))
            if found[0] == save_at:
                reasons = [causes.INCOMPLETE_LOAD]
            else:
                reasons = causes.explain(with_rng_state, lost_rng_state, untracked, trial.audited())
            raise AssertionError(
                f"The run that was resumed after step {save_at} differs from the unbroken one "
                f"{_where(*found)}\n" + "\n".join(f"Likely cause: {reason}" for reason in reasons)
            )


@dataclass
class _Trial(Generic[Built]):
    """The training runs that `check_resume` compares."""

    build: Callable[[], Built]
    step: Callable[[Built], object]
    steps: int
    save_at: int
    seed: int
    folder: str

    def __post_init__(self) -> None:
        self.lost_rng_state = False
        self.untracked_changes: list[causes.Untracked] = []
        self._rng_state: dict[str, Any] = {}
        self._untracked: dict[str, causes.Untracked] = {}

    def unbroken(self) -> Trace:
        """Train for all steps without a save, and return the state's digests after each step."""
        with self._seeded():
            built = self.build()
            return self._run(built, _checkpoint_in(built), 0, self.steps)

    def audited(self) -> list[str]:
        """Run once more up to the save, and return what the untracked-state check finds."""
        check = UntrackedStateCheck()
        with self._seeded():
            built = self.build()
            checkpoint = _checkpoint_in(built)
            causes.inspect_state(check, checkpoint)
            for _ in range(self.save_at):
                self.step(built)
                causes.inspect_state(check, checkpoint)
        return causes.unsaved(check)

    def until_save(self) -> Trace:
        """Train up to `save_at` and save. Return the state's digests after each step."""
        with self._seeded():
            built = self.build()
            checkpoint = _checkpoint_in(built)
            trace = self._run(built, checkpoint, 0, self.save_at)
            checkpoint.write(f"{self.folder}/ckpt", options=alone(None))
            self._rng_state = RandomState().state_dict()
            self._untracked = causes.untracked(built, self.step, checkpoint)
        return trace

    def resume(self, *, with_rng_state: bool = False) -> Trace:
        """Build from scratch, restore and train to the end. Return the digests after each step.

        With `with_rng_state`, the global RNG state is restored too, even if it is not tracked.
        """
        with self._seeded():
            built = self.build()
            checkpoint = _checkpoint_in(built)
            status = checkpoint.restore(f"{self.folder}/ckpt", options=alone(None))
            self.lost_rng_state = digest(RandomState().state_dict()) != digest(self._rng_state)
            if with_rng_state:
                RandomState().load_state_dict(self._rng_state)
            now = causes.untracked(built, self.step, checkpoint)
            self.untracked_changes = [
                then for name, then in self._untracked.items() if then.differs_from(now.get(name))
            ]
            trace = self._run(built, checkpoint, self.save_at, self.steps)
            status.expect_partial()
        return trace

    def _seeded(self) -> AbstractContextManager[None]:
        return seeding.Seeded({"": self.seed}, "check_resume", [])

    def _run(self, built: Built, checkpoint: Checkpoint, first: int, last: int) -> Trace:
        trace = {first: digest(checkpoint)}
        for number in range(first + 1, last + 1):
            result = self.step(built)
            trace[number] = digest(checkpoint)
            try:
                trace[number] |= digest({"(the step's result)": result})
            except UnsupportedError:
                continue  # A result that cannot be compared is ignored.
        return trace


def _checkpoint_in(built: object) -> Checkpoint:
    if isinstance(built, Checkpoint):
        return built
    found = [part for part in causes.parts(built).values() if isinstance(part, Checkpoint)]
    if len(found) > 1:
        raise TypeError("build returned several Checkpoints. Nest them in one.")
    return found[0] if found else Checkpoint(built)


def _first_difference(expected: Trace, found: Trace) -> tuple[int, list[str]] | None:
    """Return the first step at which two runs differ and the paths that do, or `None`."""
    for position, (number, state) in enumerate(found.items()):
        wanted = expected[number]
        # Straight after a restore, values may still be pending, and there is no step's result.
        names = state if position == 0 else wanted | state
        if paths := [path for path in names if wanted.get(path) != state.get(path)]:
            return number, paths
    return None


def _where(number: int, paths: list[str]) -> str:
    return f"at step {number}, in {listed(paths)}."
