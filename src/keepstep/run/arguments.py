"""Validating the arguments of a manager."""

from collections.abc import Iterable, Mapping
from typing import Any

from keepstep.formats import table
from keepstep.formats.entries import NATIVE
from keepstep.graph.whole_numbers import whole_number
from keepstep.options import CheckpointOptions
from keepstep.policies import Keep, When
from keepstep.run.retention import Retention


def retention(max_to_keep: int | None, keep: Iterable[Keep] | Keep) -> Retention:
    """Validate `max_to_keep` and `keep=`, and combine them into a `Retention`."""
    if max_to_keep is not None and whole_number("max_to_keep", max_to_keep) < 1:
        raise ValueError(f"max_to_keep must be at least 1, or None for all, not {max_to_keep}.")
    policies = tuple(keep) if isinstance(keep, Iterable) else (keep,)
    if not all(isinstance(policy, Keep) for policy in policies):
        raise TypeError(f"keep= takes EverySteps, EveryMinutes and Best, not {keep!r}.")
    return Retention(max_to_keep, policies)


def save_policies(when: Iterable[When] | When | None) -> tuple[When, ...]:
    """Validate `when=`, and return its policies. An empty tuple means that every call saves."""
    if when is None:
        return ()
    policies = tuple(when) if isinstance(when, Iterable) else (when,)
    if not policies or not all(isinstance(policy, When) for policy in policies):
        raise TypeError(
            f"when= takes EverySteps, EveryMinutes or Overhead, or a list of them, not {when!r}."
        )
    return policies


def check_format(options: CheckpointOptions | None, incremental: bool) -> None:
    """Raise `ValueError` unless a manager can use the format, incrementally if requested."""
    format = table.writable(options.format if options else NATIVE)
    if not format.keeps_runs:
        raise ValueError(
            f"A manager cannot keep a run in the {format.name} format, which holds less than "
            "a run's state. Pass those options to Checkpoint.write."
        )
    if incremental and not format.native:
        raise ValueError("incremental=True needs keepstep's own format.")


def metric_values(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Convert metrics, which may be 0-d arrays of any framework, to floats."""
    numbers = {}
    for name, value in metrics.items():
        try:
            if not isinstance(name, str) or isinstance(value, str | bytes):
                raise TypeError(name)
            name.encode()
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise TypeError(
                f"Metrics are single numbers under string names, but {name!r} is a "
                f"{type(value).__name__}. Reduce it to one number, or pass it as metadata."
            ) from None
    return numbers
