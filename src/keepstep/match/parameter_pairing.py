"""Pairs an optimizer's live parameters with the saved ones: by array, by name or by position."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass

from msgspec import structs

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, Group, View
from keepstep.manifest.schema import Owner
from keepstep.match.ledger import OptimizerPairing
from keepstep.match.match_state import ArrayPair, MatchState


@dataclass
class Param:
    """A live parameter of an optimizer.

    `path` is set if a tracked object holds the parameter, and `array` if it was also saved. `owner`
    is the position of its record in the saved optimizer, once it has been paired.
    """

    obj: object
    view: View
    group: int
    position: int
    name: str | None
    path: str | None
    array: int | None
    owner: int | None = None
    kept: bool = False  # Whether `keep_live=` covers it, and so its optimizer state.

    @property
    def label(self) -> str:
        """The name that paths and messages use for the parameter."""
        return self.path or self.name or f"[{self.group}][{self.position}]"


def live_parameters(m: MatchState, groups: list[Group], optimizer: str) -> list[Param]:
    """List an optimizer's parameters, with what the walk has found out about each."""
    params = []
    by_object: dict[int, ArrayPair] | None = None
    for number, group in enumerate(groups):
        for position, obj in enumerate(group.params):
            adapter, obj = registry.resolve(obj, optimizer)
            if isinstance(adapter, ArrayAdapter):
                view = adapter.view(obj)
            else:  # Such as a sparse parameter, which is known by name or position only.
                view = View(id(obj), "", None, "")
            path: str | None
            array: int | None
            pair = m.arrays.pairs.get(view.identity)
            if pair is None:  # The user's code may have moved it since it was paired.
                by_object = by_object or {id(p.obj): p for p in m.arrays.pairs.values()}
                pair = by_object.get(id(obj))
            if pair is not None:
                path, array = pair.path, pair.array
            elif known := m.ledger.saved_array(obj):
                path, array = known
            else:
                path, array = m.arrays.unpaired.get(view.identity), None
            name = group.names[position] if group.names else None
            kept = pair is None and (id(obj) in m.ledger.kept or view.identity in m.arrays.kept)
            if view.identity in m.arrays.resized:
                view = structs.replace(view, shape=m.arrays.resized[view.identity])
            params.append(Param(obj, view, number, position, name, path, array, kept=kept))
    return params


def pair_parameters(
    m: MatchState,
    params: list[Param],
    owners: list[Owner],
    own: Set[int],
    pairing: OptimizerPairing,
) -> bool:
    """Pair each live parameter with a saved one, by setting `owner` to its position in `owners`.

    Return whether any parameter is left unpaired until its model appears.

    Args:
        own: The positions of the saved parameters that only the optimizer held.
    """
    by_array = {o.array: i for i, o in enumerate(owners) if o.array is not None}
    for param in params:
        param.owner = by_array.get(param.array) if param.array is not None else None
    taken = {param.owner for param in params}
    # A late pass sees too little to tell a new parameter from one of an untracked model.
    alone = not m.kind.late or all(param.path is None for param in params)
    restored = {array for _, _, array in m.ledger.arrays.values()}
    waiting = False
    for param, guess in _by_name_or_position(params, owners, sorted(own - taken)):
        if guess in taken or owners[guess].array in restored:
            continue
        is_in_model = owners[guess].array is not None and guess not in own
        pairing.unsure |= is_in_model and param.path is None
        if not is_in_model or pairing.owners.get(id(param.obj)) == guess:
            param.owner = guess
        elif param.path is None and not m.kind.final:
            waiting = True
        elif param.path is None and alone:
            param.owner = guess
    return waiting


def _by_name_or_position(
    params: list[Param], owners: list[Owner], only_in_optimizer: list[int]
) -> list[tuple[Param, int]]:
    """Guess the saved position of each parameter that could not be paired through its array."""
    by_name = {o.name: i for i, o in enumerate(owners) if o.name is not None}
    counts, by_position = Counter[int](), {}
    for index, owner in enumerate(owners):
        by_position[owner.group, counts[owner.group]] = index
        counts[owner.group] += 1
    in_order = _in_order(params, only_in_optimizer)
    reserved, found = set(in_order.values()), []
    for param in params:
        if param.name is not None and by_name:
            guess = by_name.get(param.name)
        elif id(param) in in_order:
            guess = in_order[id(param)]
        else:
            guess = by_position.get((param.group, param.position))
            guess = None if guess in reserved else guess
        if param.owner is None and guess is not None:
            found.append((param, guess))
    return found


def _in_order(params: list[Param], saved: list[int]) -> dict[int, int]:
    """Pair the parameters that only the optimizer holds in order, if their count is unchanged.

    Unlike their positions, their order survives when the model gains or loses parameters. The
    result maps a parameter's `id` to its saved position.
    """
    live = [param for param in params if param.owner is None and param.path is None]
    return dict(zip(map(id, live), saved, strict=True)) if len(live) == len(saved) else {}
