"""Telling the check for untracked variables what a `Run` takes care of by itself."""

from keepstep.graph import registry
from keepstep.loop.sources import Sources
from keepstep.proof import variables
from keepstep.proof.untracked_objects import UntrackedObjectsCheck, advice_for, key_for
from keepstep.proof.variables import Tracked, Variable


def adapt(check: UntrackedObjectsCheck, sources: Sources) -> None:
    """Make the check pass over a run's loaders and replayed variables, and advise in its terms."""

    def variables_of_script(tracked: Tracked | None) -> list[Variable]:
        loaders = [source.iterable for source in sources.live.values()]
        followed = set(map(id, loaders))
        whole = {id(loader) for loader in loaders if _has_position(loader)}
        found = variables.of_script(tracked)
        iterated = found[0].iterated - followed if found else frozenset()
        for variable in found:
            variable.iterated, variable.skipped = iterated, whole
            # A resume computes it again. If it comes out differently, the resume check names it.
            variable.is_audited = variable.is_set_outside
        return found

    check.source, check.advice = variables_of_script, _advice


def _has_position(loader: object) -> bool:
    return hasattr(loader, "__next__") or registry.adapter_for_class(type(loader)).stateful


def _advice(variable: Variable) -> str:
    name, key = variable.name, key_for(variable)
    if variable.kind == "loader" and not registry.knows(type(variable.value)):
        loader = "loader" if hasattr(variable.value, "__next__") else name
        return f"Take the batches from run.batches({loader})."
    if variable.kind in ("numbers", "arrays") and variable.holder is None:
        return f"Add {key}={name} to the Run, and use run.{key} in place of {name}."
    return advice_for(variable).replace("to the Checkpoint", "to the Run")
