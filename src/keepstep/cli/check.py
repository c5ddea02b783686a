"""`keepstep check`: running a script with and without a kill, and comparing the runs."""

import functools
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from keepstep.cli import terminal
from keepstep.cli.launching import CannotCheckError, Launcher, Start
from keepstep.cli.terminal import FAILURE, FINE, MISUSE, CommandResult, Styled
from keepstep.manifest.patterns import generalised
from keepstep.proof.judging import Judgement, judge
from keepstep.proof.records import ResumeCheck
from keepstep.proof.trial import Plan
from keepstep.runtime.errors import listed

# From the best to the worst. The worst verdict of any rank is the job's.
_STATUS = {"exact": FINE, "rounding": FINE, "unchecked": MISUSE, "differs": FAILURE}
_NEVER_RESTORES = (
    "The script started from scratch, although it had a checkpoint. Call "
    "manager.restore_or_initialize() before the training loop."
)
_FINDS_NOTHING = (
    "The restarted script did not find its checkpoint. Give the run the same folder at each start, "
    "with no time or random name in its path."
)


def run(command: Sequence[str], at: int | None, steps: int, seconds: float) -> CommandResult:
    """Check a command's resume. The arguments are the options of `keepstep check`."""
    scratch = Path(tempfile.mkdtemp(prefix="keepstep-check-"))
    try:
        judgement, rank = _check(Launcher(command, scratch, time.monotonic() + seconds), at, steps)
    except CannotCheckError as error:
        judgement, rank = Judgement(ResumeCheck("unchecked", reason=str(error)), []), None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    check, notes = judgement
    data = {**vars(check), "rank": rank, "notes": notes}
    return CommandResult(_lines(check, notes, rank), data, _STATUS[check.verdict])


def _check(launcher: Launcher, at: int | None, steps: int) -> tuple[Judgement, int | None]:
    """Return the worst rank's judgement, and that rank if there are several."""
    unbroken = launcher.start("Running unbroken", Plan(at, steps))
    if at is None and not _has_steps_after_save(unbroken) and len(unbroken.traces[0].probes) > 1:
        at = 1  # The script is very short.
        unbroken = launcher.start("Running unbroken, with an earlier save", Plan(at, steps))
    _require_steps(unbroken)
    killed = launcher.start("Running again, to be killed", Plan(at, steps, keeps=True))
    _require_steps(killed)
    # If the script has ended early, one more step shows whether the resumed run ends there too.
    plan = Plan(None, min(len(killed.traces[0].after_save) + 1, steps), resumes=True)
    resumed = launcher.start("Resuming after SIGKILL", plan)
    if any(trace.restored is None for trace in resumed.traces.values()) or not resumed.traces:
        reason = _FINDS_NOTHING if resumed.has_looked else _NEVER_RESTORES
        return Judgement(ResumeCheck("differs", reason=reason), []), None
    if not all(trace.probes for trace in resumed.traces.values()):
        raise CannotCheckError("The resumed script ended without training another step.")
    resume_again = functools.cache(lambda: launcher.start("Resuming once more", plan))

    def judge_rank(rank: int) -> Judgement:
        first, second, third = (start.traces[rank] for start in (unbroken, killed, resumed))
        return judge(first, second, third, lambda: resume_again().traces[rank])

    by_rank = {rank: judge_rank(rank) for rank in sorted(killed.traces)}
    worst = max(by_rank, key=lambda rank: list(_STATUS).index(by_rank[rank].check.verdict))
    check, notes = by_rank[worst]
    notes = [*notes, resumed.change] if resumed.change and check.verdict == "differs" else notes
    return Judgement(check, notes), worst if len(by_rank) > 1 else None


def _has_steps_after_save(start: Start) -> bool:
    return all(trace.baseline and trace.after_save for trace in start.traces.values())


def _require_steps(start: Start) -> None:
    if not _has_steps_after_save(start):
        count = terminal.counted(len(start.traces[0].probes), "step")
        raise CannotCheckError(
            f"The script ended after {count}, with none left after the save. Call manager.save at "
            "each step and let when= decide, or pass a lower --at."
        )


def _lines(check: ResumeCheck, notes: list[str], rank: int | None) -> list[str]:
    on_rank = "" if rank is None else f" on rank {rank}"
    where = f" at step {check.step}{on_rank}, in {listed(generalised(check.paths), 5)}"
    word, colour, rest = {
        "exact": ("exact", "green", f": the resumed run is the same, up to step {check.step}."),
        "rounding": ("rounding", "green", f": only the last bits differ, first{where}."),
        "differs": ("differs", "red", f"{where}." if check.paths else ""),
        "unchecked": ("could not check", "yellow", f": runs differ{where}." if check.paths else ""),
    }[check.verdict]
    details = [terminal.paint(f"  {line}") for line in (*check.reason.splitlines(), *notes)]
    return [terminal.paint(Styled(word, colour)) + terminal.paint(rest), *details]
