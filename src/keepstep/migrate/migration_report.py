"""The report of what a migration restored, and what it could not restore."""

from dataclasses import dataclass, field
from typing import NamedTuple

from keepstep.runtime.errors import printable


class Pair(NamedTuple):
    """A PyTorch module and the saved layer that it was restored from.

    Attributes:
        live: The module's name.
        saved: The path of the saved layer.
        kind: What kind of layer both are.
        by: The criterion that paired the two, such as their names or their shapes.

    Examples:
        >>> import keras
        >>> old = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> path = keepstep.Checkpoint(model=old).write("runs/keras")
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> report = keepstep.migrate.to_torch(path, model)
        >>> report.pairs[0].live, report.pairs[0].kind
        ('0', 'dense')
    """

    live: str
    saved: str
    kind: str
    by: str


@dataclass
class Report:
    """What `to_torch` restored and what it did not. Print it for a readable summary.

    Attributes:
        source: The checkpoint.
        pairs: The layers that were restored.
        step: The optimizer's step count, if an optimizer was given.
        slots: How many tensors of optimizer state were restored.
        settings: The hyperparameters that the optimizer got from the checkpoint.
        not_held: The layers and settings that the checkpoint does not have, each with a note. They
            keep their live values, so check that those match the old run.
        unused: The paths of the saved arrays that were not restored.
        frozen: The weights that Keras's layers lack, which were set to zero and frozen.

    Examples:
        >>> import keras
        >>> old = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> path = keepstep.Checkpoint(model=old).write("runs/keras")
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> report = keepstep.migrate.to_torch(path, model)
        >>> len(report.pairs), report.unused
        (1, [])
    """

    source: str
    pairs: list[Pair] = field(default_factory=list)
    step: int | None = None
    slots: int = 0
    settings: dict[str, object] = field(default_factory=dict)
    not_held: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"From {self.source}:"]
        lines += [
            f"  {p.live or '(the model)'} <- {p.saved} ({p.kind}, by {p.by})" for p in self.pairs
        ]
        if self.step is not None:
            facts = [f"step {self.step:,}", f"{self.slots:,} slots"]
            facts += [f"{name}={value!r}" for name, value in self.settings.items()]
            lines.append(f"  optimizer: {', '.join(facts)}")
        if self.not_held:
            lines.append("Not in the checkpoint, and left as they were:")
            lines += [f"  {name}: {note}" for name, note in self.not_held.items()]
        if self.frozen:
            lines.append(
                "Not in Keras, so set to zero and frozen. Freeze them at each restart too:"
            )
            lines += [f"  {name}" for name in self.frozen]
        if self.unused:
            lines += ["Saved, and not used:", *(f"  {path}" for path in self.unused)]
        return "\n".join(map(printable, lines))
