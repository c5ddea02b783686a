"""Naming what a resumed run has lost, as the user wrote it, with the code that saves it."""

from collections.abc import Callable, Iterable

from keepstep.manifest.patterns import generalised
from keepstep.proof.comparison import Difference
from keepstep.proof.records import AfterRestore, Baseline, Probe, Unsaved
from keepstep.proof.untracked_objects import holds_number
from keepstep.runtime.errors import listed

# The order in which causes are listed. The earlier kinds are more likely to matter.
_ORDER = ("object", "environment", "loader", "arrays", "attribute", "numbers")
_MOST_CAUSES = 5
UNKNOWN = (
    "No variable of the script explains it. Something that a step uses is not tracked, such as "
    "the position of a generator function, a variable of another module, or state inside a "
    "library. If the values that differ are timings, pass their paths as harmless= to the manager."
)


class Losses:
    """The variables and attributes that had one value at the save and another after the resume.

    Args:
        expected: The interrupted run's probe of the first step after the checkpoint.
        found: The resumed run's probe of that step.
        is_ignored: Whether a name or a key is declared harmless, or differs in every run.

    Attributes:
        lost: Those that training changes.
        redrawn: The arrays that training leaves alone, and that differ at each start.
    """

    def __init__(
        self,
        baseline: Baseline,
        restored: AfterRestore,
        expected: Probe,
        found: Probe,
        is_ignored: Callable[[str], bool],
    ) -> None:
        self._baseline, self._restored = baseline, restored
        self.lost: list[Unsaved] = []
        self.redrawn: list[Unsaved] = []
        self._proven: set[str] = set()
        for one in baseline.unsaved:
            then, now = expected.variables.get(one.key), found.variables.get(one.key)
            after = restored.digests.get(one.key)
            if after == one.digest or is_ignored(one.name) or is_ignored(one.key):
                continue
            if one.kind == "attribute":
                self.lost += [one] if after != "" or one.changes else []
            elif not one.changes and now is not None and then in (None, one.digest):
                is_data = one.kind in ("arrays", "object") or one.name.endswith("indices")
                if is_data and now != one.digest and after in (None, now):
                    self.redrawn.append(one)
            elif then != now and None not in (then, now):
                self.lost.append(one)
                self._proven.add(one.key)
            # These do their harm in the first step, and may look right after it.
            elif one.changes and (not one.digest or (one.kind == "arrays" and one.matters)):
                self.lost.append(one)
                self._proven.update([one.key] if after and one.key in restored.entering else [])

    def certain(self, *, has_noise: bool) -> list[Unsaved]:
        """Return the losses that make a run differ, however close the tracked values are.

        An EMA model is one. `has_noise` says that the tracked values differ slightly. That may be
        why an untracked array differs too, and it is a sign that a lost object has had an effect.
        """
        state = [one for one in self.lost if one.matters]
        if has_noise:
            return [one for one in state if one.kind != "arrays"]
        return [one for one in state if one.key in self._proven]

    def explain(self, difference: Difference) -> list[str]:
        """Return a sentence or two for each likely cause of a difference, the likeliest first."""
        saved, restored = self._baseline.probe.sample.leaves(), self._restored.sample.leaves()
        # A restore may put a number into an array, which has another kind of sample.
        alike = [p for p in difference.paths if type(restored.get(p)) is type(saved.get(p))]
        wrong = [path for path in alike if restored.get(path) != saved.get(path)]
        causes = []
        # A trainer may apply a restored value late, so any other loss is the likelier cause.
        if wrong and not any(one.changes or one.matters for one in self.lost):
            causes.append(
                f"{listed(generalised(wrong), 3)} was already wrong just after the restore, so a "
                "load_state_dict skips it."
            )
        if self.redrawn:
            names = listed([f"{one.name} ({one.what})" for one in self.redrawn], 3)
            causes.append(
                f"{names} is drawn anew at each start, so the resumed run has other data. Seed the "
                "RNG before the script creates it, as with torch.manual_seed(0)."
            )
        lost = sorted(
            self.lost, key=lambda one: (not one.matters, not one.changes, _ORDER.index(one.kind))
        )
        if causes or any(one.matters for one in lost):
            lost = [one for one in lost if one.matters]
        causes += describe(lost)
        if difference.rngs and not any(one.matters for one in lost) and not self.redrawn:
            causes.append(
                f"The global RNG state of {listed(difference.rngs)} differs, so the resumed job "
                "seeds or draws from it where the first job did not. Seed only before the restore, "
                "and loop over a keepstep.ResumableLoader instead of a bare DataLoader."
            )
        return causes or [UNKNOWN]


def describe(lost: Iterable[Unsaved]) -> list[str]:
    """Return a line for each of the first few losses, with the code that saves it."""
    lines = {one.name: f"{one.name} ({one.what}) was lost. {one.advice}" for one in lost}
    names = list(lines)
    rest = [f"So were {listed(names[_MOST_CAUSES:], 12)}."] if names[_MOST_CAUSES:] else []
    return [*(lines[name] for name in names[:_MOST_CAUSES]), *rest]


def step_went_back(restored: int, step: int, baseline: Baseline | None) -> str:
    """Return the causes of a first step whose number is below that of the `restored` one."""
    unsaved = [one for one in baseline.unsaved if one.changes] if baseline else []
    lost = [one for one in unsaved if one.matters or holds_number(one, restored)]
    first = (
        f"The run resumed from step {restored}, but its next step has the number {step}, so the "
        "step counter was lost."
    )
    advice = "Add step=0 to the Checkpoint, and count with ckpt.step."
    return "\n".join([first, *describe(lost)]) if lost else f"{first} {advice}"
