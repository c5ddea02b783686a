"""What one pass over live objects has found so far. The rules for each kind of object add to it."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from msgspec import Struct

from keepstep.graph import values
from keepstep.graph.adapter import ArrayAdapter, View
from keepstep.graph.places import Lenders
from keepstep.manifest import paths
from keepstep.manifest.saved import DONE, OPEN, Edge, SavedGraph
from keepstep.manifest.schema import ArrayRef, Entry, Key, NodeRef, Shape
from keepstep.match import report
from keepstep.match.classes import Classes
from keepstep.match.ledger import Claims, Ledger, MatchedContainer, OptimizerPairing
from keepstep.match.mapped_files import MappedFiles
from keepstep.match.plan import Fetch, InPlace, Plan
from keepstep.match.report import Missing, Problem
from keepstep.match.rules import NOWHERE, Rules
from keepstep.match.schedulers import SchedulerState
from keepstep.runtime.warnings import DeferredWarning

# The last segment of an array's path, its live shape and its saved shape.
Reshaping = tuple[str, Shape | None, Shape]


@dataclass(frozen=True)
class Pass:
    """Which kind of pass it is.

    Attributes:
        late: Whether it follows the restore's first, and so leaves alone what has been restored.
        final: Whether to guess at an optimizer's parameters rather than wait for their model.
        frontier: If set, a late pass enters only these saved nodes and unclaimed ones.
    """

    late: bool = False
    final: bool = True
    frontier: Set[int] | None = None


class Visit(Protocol):
    """How a rule has a child matched, whatever its kind."""

    def __call__(self, obj: object, edge: Edge | None, path: str, fixed_types: bool = False) -> Any:
        """Return the object, or the value or recipe that is to replace it.

        `fixed_types` is `ContainerAdapter.fixed_types` of its parent.
        """


class ArrayPair(Struct, gc=False):
    """A live array, the path at which it met its saved one, and what its parent is to hold."""

    obj: object
    path: str
    array: int
    result: object
    fill: InPlace | None = None
    in_sequence: bool = False
    is_view: bool = False  # Whether `match.views` chooses between filling and replacing it.


class ArrayPairs:
    """Which live arrays have a saved one. The keys are `View.identity`, unless said otherwise.

    Attributes:
        unpaired: The path of every live array that has none.
        shaped: By `id`, the shapes that lazy arrays are to get.
        hollow: Whether any live array had a shape and no values.
        kept: For each array that `keep_live` covers, the path that was kept.
        resized: The saved shape of each array that is to take it.
        resizings: How often one of those has been met. A tied one counts at each of its paths.
        reshapings: What `resize` has done to the arrays that it names.
        weights: The weights that are to be filled, each with its path and its saved array.
    """

    def __init__(self) -> None:
        self.pairs: dict[Hashable, ArrayPair] = {}
        self.unpaired: dict[Hashable, str] = {}
        self.shaped: dict[int, Shape] = {}
        self.kept: dict[Hashable, str] = {}
        self.resized: dict[Hashable, Shape] = {}
        self.resizings = 0
        self.reshapings: set[Reshaping] = set()
        self.hollow = False
        self.hollow_unpaired: set[Hashable] = set()
        self.weights: list[tuple[object, str, int]] = []

    def pair(self, obj: object, view: View, array: int, path: str) -> None:
        """Note a pairing for which something else does the filling."""
        self.pairs.setdefault(view.identity, ArrayPair(obj, path, array, obj))


class ViewState:
    """What `match.views` has found.

    Attributes:
        bases: The `View.base` of each array that is to be filled in any case.
        viewed: That of each other array.
        waiting: The views that are to be decided on after the walk.
        replaced: The paths of the views that are to be replaced, but for the items of sequences.
        moved: For each kind of view, the bases in which one has moved.
        sequence: The path of the outermost sequence that the walk is in.
        in_models: What each adapter's `variables_in_process` has given.
    """

    def __init__(self) -> None:
        self.bases: set[Hashable] = set()
        self.viewed: set[Hashable] = set()
        self.waiting: list[Any] = []
        self.replaced: list[str] = []
        self.moved: dict[Hashable, set[Hashable]] = defaultdict(set)
        self.sequence = ""
        self.in_models: dict[ArrayAdapter, Set[Hashable]] = {}
        self.lenders, self.files = Lenders(), MappedFiles()

    def reaches(self, base: Hashable) -> bool:
        """Whether any array that has been matched lies in a base."""
        return base in self.bases or base in self.viewed


class MatchState:
    """The plan of one pass, and all else that it has found. Nothing live has changed yet.

    Attributes:
        restored: The live paths that are to get a saved value.
        whole: Paths that count as restored, but are reported through what is under them.
        containers: The live objects that were matched child by child.
        arrivals: The objects that a late pass found for unclaimed edges, by path.
        reserved: Saved edges that a `Checkpoint`'s own names take from its root object.
        made_nodes: By index, what stands for a saved node, so that shared ones stay shared.
        made_arrays: Likewise for saved arrays.
        models: The paths of the live modules that are part of no other.
        patterns_used: Those of `keep_live` that have matched.
        in_sequence: Whether the walk is now inside a list, a tuple or a deque.
        in_variables: Whether the container that it is in `holds_variables`.
        required: Whether a live value without a saved one is an error, where the walk is now.
    """

    def __init__(
        self, graph: SavedGraph, fetch: Fetch, rules: Rules, ledger: Ledger, kind: Pass
    ) -> None:
        self.graph, self.fetch, self.rules, self.ledger = graph, fetch, rules, ledger
        self.kind = kind
        self.plan, self.claims = Plan(), Claims(ledger.claims)
        self.plan.runs_user_code = rules.transform is not None or callable(rules.rename)
        self.classes, self.arrays, self.views = Classes(), ArrayPairs(), ViewState()
        self.restored: list[str] = []
        self.whole: list[str] = []
        self.missing: list[Missing] = []
        self.problems: list[Problem] = []
        self.containers: list[MatchedContainer] = []
        self.optimizers: dict[str, OptimizerPairing] = {}
        self.schedulers: list[SchedulerState] = []
        self.arrivals: dict[str, object] = {}
        self.reserved: set[Edge] = set()
        self.made_nodes: dict[int, object] = {}
        self.made_arrays: dict[int, object] = {}
        self.excused: list[str] = []
        self._lost: list[str] = []
        self.models: list[str] = []
        self.patterns_used: set[str] = set()
        self.in_sequence = self.in_variables = False
        self.required = not kind.late
        # Whether the rules can single out a value inside a state that is otherwise taken whole.
        self.selective = bool(rules.kept) or rules.rename is not None
        # Builds wait for the walk, and optimizers for both, to know what is paired with what.
        self._builds: deque[tuple[Callable[[], None], bool]] = deque()
        self._slots: deque[tuple[Callable[[], None], bool]] = deque()

    def finish(self) -> None:
        """Do the work that had to wait for the end of the walk."""
        while queue := self._builds or self._slots:
            step, self.required = queue.popleft()
            step()
        self.restored += [m.path for m in self.missing if m.identity in self.arrays.pairs]
        self.missing = [m for m in self.missing if m.identity not in self.arrays.pairs]
        self.plan.warnings += [
            DeferredWarning("restored-as-data", report.lost_class(lost))
            for lost in self.classes.lost
        ]
        if untold := [path for path in self._lost if path not in self.ledger.lost]:
            self.ledger.lost.update(untold)
            self.plan.warnings.append(
                DeferredWarning("state-not-saved", report.not_in_file(untold))
            )

    def drop_steps(self) -> None:
        """Forget the plan. Its steps refer back to this, which would keep live objects alive."""
        self.plan.loads.clear()
        self.plan.changes.clear()
        self._builds.clear()
        self._slots.clear()
        self.views.waiting.clear()

    def reached(self) -> set[int]:
        """The `id` of each live container, object and array that this pass has plans for."""
        objects = [container.obj for container in self.containers]
        objects += [step.obj for step in self.plan.loads] + [step.obj for step in self.plan.fills]
        return set(map(id, objects))

    def value(self, stored: Key, like: object = None) -> Any:
        """An immutable value or a key, of the class of `like` if that is an enum."""
        return values.decode(stored, lambda name: self.find_class(name, like), lambda _: True)

    def find_class(self, name: str, like: object) -> type | None:
        """The class to use for a stored name, or `None` for plain data."""
        return type(like) if isinstance(like, Enum) else self.classes.find(name)

    def after_builds(self, step: Callable[[], None]) -> None:
        """Run a step after all those of `after_walk`."""
        self._slots.append((step, self.required))

    def after_walk(self, step: Callable[[], None]) -> None:
        """Run a step when every live object has been paired."""
        self._builds.append((step, self.required))

    def locate(self, path: str, default: Edge | None) -> Edge | None:
        """The saved edge for a live path: where `rename` sends it, or else the default."""
        saved = self.rules.saved_path(path)
        if saved is None:
            return default
        route = self.graph.route(saved)
        if (
            route is None
            and saved != NOWHERE
            and not (self.kind.late or callable(self.rules.rename))
        ):
            self.plan.warnings.append(
                DeferredWarning(
                    "pattern-unmatched", f"rename sends {path!r} to {saved!r}, which was not saved."
                )
            )
        return self.follow(route)

    def follow(self, route: list[Edge] | None) -> Edge | None:
        """Open the edges that lead to a saved place, and return the last."""
        for edge in (route or ())[:-1]:
            self.claims.mark(edge, OPEN)
        return route[-1] if route else None

    def claim(self, edge: Edge, path: str) -> None:
        """Note that a live path takes all that is under an edge."""
        self.claims.of(edge.node)[edge.position] = DONE
        self.restored.append(path)

    def note_module(self, path: str) -> None:
        """Note that the walk has come to a module."""
        if not (self.models and paths.is_under(path, self.models[-1])):
            self.models.append(path)

    def keeps(self, path: str) -> bool:
        """Whether `keep_live` covers a path."""
        found = self.rules.kept.covering(path) if self.rules.kept else ()
        self.patterns_used.update(found)
        return bool(found)

    def stays(self, path: str) -> bool:
        """Whether the rules leave alone a part of a state that is otherwise taken whole."""
        if not self.selective:
            return False
        if self.keeps(path):
            self.whole.append(path)
            return True
        if unsaved := self.rules.leaves_alone(path):
            self.miss(path, "value")
        return unsaved

    def excuse(self, path: str, *, lost: bool = False) -> None:
        """Note state that has no saved value, as in a checkpoint from before it was tracked.

        If it is `lost`, the run needs it, and the user is warned.
        """
        self.whole.append(path)
        (self._lost if lost else self.excused).append(path)

    def miss(self, path: str, what: str, identity: Hashable = None) -> None:
        """Note a live value that has no saved one."""
        self.missing.append(Missing(path, what, identity, self.required))

    def misfit(self, path: str, what: str, saved: Entry, remedy: str = "") -> None:
        """Note a live value whose saved one is of another shape or kind."""
        text = f"live {what}, saved {report.describe(self.graph, saved)}"
        self.problems.append(Problem(path, text, remedy))

    def clash(self, path: str, first: str) -> None:
        """Note one live object for which two different values were saved."""
        text = f"is tied to {first or 'the root'}, but the two were saved with different values"
        self.problems.append(Problem(path, text, report.UNTIE))

    def differ(self, first: Entry, second: Entry) -> bool:
        """Whether two saved entries hold different values."""
        for a, b in zip(self.graph.reach(first), self.graph.reach(second), strict=False):
            if isinstance(a, ArrayRef) and isinstance(b, ArrayRef):
                same = self.fetch.same(a.index, b.index)
            elif isinstance(a, NodeRef) and isinstance(b, NodeRef):
                x, y = self.graph.nodes[a.index], self.graph.nodes[b.index]
                same = x.keys == y.keys and len(x.values) == len(y.values)
            else:
                same = type(a) is type(b) and a == b
            if not same:
                return True
        return False
