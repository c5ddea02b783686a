"""Of two restores that reach one object, the later wins, whichever reaches it first."""

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter
from keepstep.manifest.saved import Edge
from keepstep.manifest.schema import ArrayRef
from keepstep.match.ledger import Overtaken
from keepstep.match.state import MatchState


def note(m: MatchState, overtaken: Overtaken) -> None:
    """Tell an earlier restore, which still has values to deliver, what a pass has filled."""
    objects = [pair.obj for pair in m.arrays.pairs.values()]
    objects += [step.obj for step in m.plan.loads]
    objects += [pairing.optimizer() for pairing in m.optimizers.values()]
    for obj in objects:
        overtaken.add(obj)
    containers = {container.path: container.obj for container in m.containers}
    for path in (*m.restored, *m.whole):
        above, _, segment = path.rpartition("/")
        if segment and above in containers:
            overtaken.add(containers[above], segment)


def pass_over(m: MatchState, given: object, edge: Edge, path: str) -> None:
    """Count a live object as restored, and leave it the values that a later restore gave it."""
    m.claim(edge, path)
    adapter, obj = registry.resolve(given, path)
    if isinstance(adapter, ArrayAdapter) and type(entry := m.graph.at(edge)) is ArrayRef:
        m.arrays.pair(obj, adapter.view(obj), entry.index, path)  # So that its slots find it.
