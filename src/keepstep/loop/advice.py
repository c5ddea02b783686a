"""Telling the check for untracked variables what a `Run` takes care of by itself."""

from collections.abc import Container
from functools import partial

from keepstep.data.loader import ResumableLoader
from keepstep.graph import registry
from keepstep.graph.introspection import attributes_of
from keepstep.loop.loops import Loops
from keepstep.loop.sources import Sources
from keepstep.proof import variables
from keepstep.proof.untracked_objects import UntrackedObjectsCheck, advice_for, key_for
from keepstep.proof.variables import Tracked, Variable


def adapt(
    check: UntrackedObjectsCheck, loops: Loops, sources: Sources, names: Container[str]
) -> None:
    """Make the check pass over a run's loaders and replayed variables, and advise in its terms.

    `names` are the names that the run tracks.
    """

    def variables_of_script(tracked: Tracked | None) -> list[Variable]:
        loaders: list[object] = [source.iterable for source in sources.live.values()]
        # A progress bar may be between the run and the loader.
        loaders += [attributes_of(loader).get("iterable") for loader in loaders]
        followed = set(map(id, loaders + loops.passed()))
        whole = {id(loader) for loader in loaders if _has_position(loader)}
        found = variables.of_script(tracked)
        iterated = found[0].iterated - followed if found else frozenset()
        for variable in found:
            variable.iterated, variable.skipped = iterated, whole
            # A resume computes it again. If it comes out differently, the resume check names it.
            variable.is_audited = variable.is_set_outside
        return found

    check.source, check.advice = variables_of_script, partial(_advice, names)
    check.loaders = lambda: [source.loader for source in sources.live.values()]


def _has_position(loader: object) -> bool:
    return hasattr(loader, "__next__") or registry.adapter_for_class(type(loader)).stateful


def _advice(names: Container[str], variable: Variable) -> str:
    name, key = variable.name, key_for(variable)
    is_iterator = hasattr(variable.value, "__next__")
    is_loadable = is_iterator or type(variable.value) is ResumableLoader
    if variable.kind == "loader" and not (is_loadable and registry.knows(type(variable.value))):
        return f"Take the batches from run.batches({'loader' if is_iterator else name})."
    if name in names and variable.kind in ("numbers", "arrays"):
        return f"The Run only has its first value. Write run.{name} in place of {name} in the loop."
    if name in names:
        return f"The Run has an earlier object of that name. Write run.{name} = {name}."
    if variable.kind in ("numbers", "arrays") and variable.holder is None:
        return f"Add {key}={name} to the Run, and use run.{key} in place of {name}."
    return advice_for(variable).replace("to the Checkpoint", "to the Run")
