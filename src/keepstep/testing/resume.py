"""`check_resume`: a test that a training loop resumes exactly, which explains any failure."""

import contextlib
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from keepstep import Checkpoint, RandomState, UnsupportedError
from keepstep.data import seeding
from keepstep.graph.digest import digest
from keepstep.graph.introspection import attributes_of
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.manifest.patterns import generalised
from keepstep.options import alone
from keepstep.proof.judging import Trace, judge
from keepstep.proof.observer import Observer
from keepstep.proof.records import Baseline, Probe
from keepstep.proof.variables import Variable
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import WarningScope

Built = TypeVar("Built")


def check_resume(
    build: Callable[[], Built],
    step: Callable[[Built], object],
    *,
    steps: int = 6,
    save_at: int | None = None,
    seed: int = 0,
) -> None:
    """Train without interruption, then again with a save and a restore, and compare every bit.

    This is the comparison of `keepstep check`, in one process. As a manager does, it restores the
    global RNG states even if they are not tracked. A difference within rounding passes, if two runs
    without a restore differ too.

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
        runs = _Runs(build, step, steps, save_at, seed, f"{folder}/ckpt")
        check = judge(runs.from_scratch(), runs.from_scratch(), runs.resumed(), runs.resumed).check
    where = f" at step {check.step}, in {listed(generalised(check.paths))}" if check.paths else ""
    if check.verdict == "differs":
        raise AssertionError(
            f"The run that was resumed after step {save_at} differs from the unbroken one{where}."
            + "".join(f"\nLikely cause: {line}" for line in check.reason.splitlines())
        )
    if check.verdict == "unchecked" and check.paths:
        raise AssertionError(f"Two runs differ{where}.\n{check.reason}")


@dataclass
class _Runs(Generic[Built]):
    """The training runs that `check_resume` compares. `path` is that of their checkpoint."""

    build: Callable[[], Built]
    step: Callable[[Built], object]
    steps: int
    save_at: int
    seed: int
    path: str

    def from_scratch(self) -> Trace:
        """Train for all steps, and save on the way."""
        with seeding.Seeded({"": self.seed}, "check_resume", []):
            built, checkpoint, observer = self._start()
            observer.variables.observe(is_second_step=False)
            observer.attributes.inspect_all(ReadOnlyCapture.of(checkpoint))
            trace = Trace(self._train(built, observer, 0, self.save_at))
            checkpoint.write(self.path, options=alone(None))
            self._rng_states = RandomState().state_dict()
            capture = ReadOnlyCapture.of(checkpoint)
            observer.variables.inspect(capture)
            observer.attributes.inspect_all(capture)
            start = observer.complete_probe(self.save_at, saves=True)
            start.position = self.save_at
            trace.baseline = Baseline(start, observer.unsaved())
            trace.probes += self._train(built, observer, self.save_at, self.steps)
        return trace

    def resumed(self) -> Trace:
        """Build from scratch, restore, and train to the end."""
        with seeding.Seeded({"": self.seed}, "check_resume", []):
            built, checkpoint, observer = self._start()
            status = checkpoint.restore(self.path, options=alone(None))
            RandomState().load_state_dict(self._rng_states)
            trace = Trace(restored=observer.after_restore())
            trace.probes = self._train(built, observer, self.save_at, self.steps)
            status.expect_partial()
        return trace

    def _start(self) -> tuple[Built, Checkpoint, Observer]:
        built = self.build()
        checkpoint = _checkpoint_in(built)
        observer = Observer(lambda: checkpoint, WarningScope(), alone(None))
        observer.variables.source = lambda _: _variables(built, self.step)
        return built, checkpoint, observer

    def _train(self, built: Built, observer: Observer, first: int, last: int) -> list[Probe]:
        probes = []
        for number in range(first + 1, last + 1):
            result = self.step(built)
            if number == 1:
                observer.variables.observe(is_second_step=True)
            probes.append(observer.complete_probe(number, saves=False))
            with contextlib.suppress(UnsupportedError):  # Such a result cannot be compared.
                probes[-1].digests |= digest({"(the step's result)": result})
        return probes


def _variables(built: object, step: Callable[..., object]) -> list[Variable]:
    """Return what `build` returned and what `step` closes over, as the script's variables."""
    found = {} if isinstance(built, Checkpoint) else dict(_parts(built))
    code = getattr(step, "__code__", None)
    cells = getattr(step, "__closure__", None) or ()
    for name, cell in zip(getattr(code, "co_freevars", ()), cells, strict=False):
        with contextlib.suppress(ValueError):  # The variable has not been assigned.
            found.setdefault(name, cell.cell_contents)
    file = getattr(code, "co_filename", "step")
    return [Variable((file, "", name), name, value, True) for name, value in found.items()]


def _parts(built: object) -> Mapping[str, object]:
    if isinstance(built, dict):
        return {str(key): value for key, value in built.items()}
    if isinstance(built, tuple | list):
        return {f"build()[{index}]": value for index, value in enumerate(built)}
    return attributes_of(built)


def _checkpoint_in(built: object) -> Checkpoint:
    if isinstance(built, Checkpoint):
        return built
    found = [part for part in _parts(built).values() if isinstance(part, Checkpoint)]
    if len(found) > 1:
        raise TypeError("build returned several Checkpoints. Nest them in one.")
    return found[0] if found else Checkpoint(built)
