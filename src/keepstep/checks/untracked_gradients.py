"""The check for a save between two optimizer steps that omits the accumulated gradients."""

from keepstep.checks.base import Check
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.runtime.warnings import Code, WarningScope, current_scope

_UNTRACKED: Code = "untracked-gradients"
_UNREACHABLE: Code = "unreachable-gradients"


class UntrackedGradientsCheck(Check):
    """Warns once if a save omits gradients that no optimizer step has used yet.

    Attributes:
        has_found: Whether any save has omitted such gradients.
    """

    def __init__(self) -> None:
        self.has_found = False
        self._findings: list[tuple[Code, str]] = []
        # A `Checkpoint` warns only once, however many managers save it.
        self._warnings = WarningScope()

    def inspect(self, capture: ReadOnlyCapture) -> None:
        if self._warnings.has_warned(_UNTRACKED) or self._warnings.has_warned(_UNREACHABLE):
            return
        for path, gradient in capture.unused_gradients():
            code = _UNREACHABLE if gradient is None else _UNTRACKED
            is_saved = gradient is not None and (
                capture.has(gradient) or capture.index_of(gradient) is not None
            )
            if not is_saved and not current_scope().is_harmless(code, path):
                self._findings.append((code, path))
                self.has_found = True

    def report(self) -> None:
        findings, self._findings = self._findings, []
        if findings:
            # Tracking the gradients, as the other warning advises, would not save hidden ones.
            code, last_path = max(reversed(findings), key=lambda found: found[0] == _UNREACHABLE)
            message = _untracked(last_path) if code == _UNTRACKED else _unreachable(last_path)
            paths = [path for found, path in findings if found == code]
            self._warnings.warn(code, message, paths=paths, once=True)


def _untracked(path: str) -> str:
    return (
        f"The parameters of {path or 'the optimizer'} have gradients that no step has used yet, "
        "and a resumed run would lack them. Track keepstep.Gradients(model) too, or save after an "
        "optimizer step. If no step will use the gradients, call zero_grad() before saving."
    )


def _unreachable(path: str) -> str:
    return (
        "This save comes between two accumulated batches, whose gradients FSDP or DeepSpeed keeps "
        f"out of reach at {path or 'the root'}, so a resumed run would lack them. Save after an "
        "optimizer step. Under FSDP you can also sync the gradients at each batch, as with "
        "accelerate's sync_each_batch=True."
    )
