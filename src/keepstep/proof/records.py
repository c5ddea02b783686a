"""What a run records about its own state, so that a resumed run can be compared with it."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct, field

from keepstep.graph.sample import Sample

Verdict = Literal["unchecked", "exact", "rounding", "differs"]
# `object` is a model, an optimizer or anything else with a state of its own. `arrays` is an array
# or a container of them, and `numbers` is any other value.
Kind = Literal["object", "environment", "loader", "arrays", "attribute", "numbers"]


@dataclass(frozen=True)
class ResumeCheck:
    """The result of comparing a resumed run with the interrupted run that it repeats.

    Attributes:
        verdict: `"exact"` if all compared values are equal, `"rounding"` if they differ only as
            nondeterministic kernels make them, `"differs"` if they differ by more, and
            `"unchecked"` if nothing has been compared.
        step: For `"differs"`, the first step that does. Otherwise the last step that was compared.
        paths: The paths of the compared values that differ.
        reason: The likely cause of a difference, what was compared, or why nothing was.

    Examples:
        >>> def train(until):
        ...     ckpt = keepstep.Checkpoint(weights=np.zeros(2), step=0)
        ...     when = keepstep.policies.EverySteps(10)
        ...     with keepstep.CheckpointManager(ckpt, "runs/a", when=when) as manager:
        ...         manager.restore_or_initialize()
        ...         for ckpt.step in range(ckpt.step + 1, until + 1):
        ...             ckpt.weights += np.random.rand(2)
        ...             manager.save(ckpt.step)
        ...     return manager.resume_check
        >>> train(15).verdict
        'unchecked'
        >>> check = train(20)
        >>> check.verdict, check.step
        ('exact', 14)
    """

    verdict: Verdict
    step: int | None = None
    paths: tuple[str, ...] = ()
    reason: str = ""


class Probe(Struct, omit_defaults=True):
    """A sample of a run's state after one step.

    Attributes:
        position: How many steps have passed since the checkpoint.
        step: The number that the script gave the step, if it gave one.
        time: When the probe was taken, in seconds since the epoch.
        rngs: A digest of each global RNG's state, by library.
        saves: Whether the run also saved at this step.
        variables: At position 1, a digest of each `Unsaved` variable that may change, by its key.
        digests: Under `keepstep check`, a digest of every bit of every tracked value, by path.
    """

    position: int
    step: int | None
    time: float
    sample: Sample
    rngs: dict[str, str]
    saves: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)


class Unsaved(Struct, omit_defaults=True):
    """A variable of the script, or an attribute of a tracked object, that a checkpoint lacks.

    Attributes:
        key: Identifies it in another process.
        name: As the user would write it, such as `self.scheduler`.
        what: Its type and its file, for messages.
        digest: A digest of its value at the save. The value itself may be private.
        advice: The code that saves it.
        changes: Whether training has changed it, or `None` if that is not known yet.
        matters: Whether it is state that a run is incomplete without, as a second model is.
    """

    key: str
    name: str
    kind: Kind
    what: str
    digest: str
    advice: str
    changes: bool | None = None
    matters: bool = False


class Baseline(Struct):
    """The state at a checkpoint, from which later probes measure how far the values have moved."""

    probe: Probe
    unsaved: list[Unsaved] = field(default_factory=list)


class AfterRestore(Struct):
    """The state just after a restore.

    Attributes:
        digests: A digest of each variable and unsaved attribute, by its key.
        entering: The keys of the variables that reach the training loop with these values.
    """

    sample: Sample
    digests: dict[str, str]
    entering: list[str]
