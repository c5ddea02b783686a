"""The state that the matching modules share during one pass over the live objects."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

import numpy as np
from msgspec import Struct

from keepstep.graph import registry, values
from keepstep.graph.adapter import ArrayAdapter, View
from keepstep.graph.view_positions import NumpyBufferFinder
from keepstep.manifest import paths
from keepstep.manifest.dtypes import Array
from keepstep.manifest.saved import DONE, OPEN, Edge, SavedGraph
from keepstep.manifest.schema import ArrayRef, Entry, Key, NodeRef, Shape
from keepstep.match import mismatch
from keepstep.match.build import Classes
from keepstep.match.ledger import Claims, Ledger, MatchedContainer, OptimizerPairing
from keepstep.match.mapped_files import MappedFiles
from keepstep.match.mismatch import Missing, Problem
from keepstep.match.plan import Fetch, InPlace, Plan
from keepstep.match.rules import NOWHERE, Rules
from keepstep.match.schedulers import SchedulerState
from keepstep.runtime.warnings import DeferredWarning

# A change of shape: the last segment of an array's path, its live shape and its saved shape.
Reshaping = tuple[str, Shape | None, Shape]


@dataclass(frozen=True)
class Pass:
    """The options for one walk over the live objects: the restore itself, or a later delivery.

    Attributes:
        late: Whether this pass delivers pending values after the restore has returned. It then
            skips what has been restored.
        final: Whether to pair an optimizer's parameters by name or position now, instead of waiting
            for their model to appear.
        frontier: If set, the indices of the saved nodes that have pending values under them. A late
            pass then skips the other nodes that were already matched.
    """

    late: bool = False
    final: bool = True
    frontier: Set[int] | None = None


class Visit(Protocol):
    """The callback through which a matching module has a child matched, whatever its kind."""

    def __call__(
        self, obj: object, edge: Edge | None, path: str, fixed_types: bool = False
    ) -> object:
        """Return the object itself, or the value or recipe that is to replace it.

        `fixed_types` is `ContainerAdapter.fixed_types` of the object's parent.
        """


class ArrayPair(Struct, gc=False):
    """A live array that has been matched with the saved array whose index is `array`.

    `result` is what the parent holds after the restore: `obj` itself, or a recipe for its
    replacement.
    """

    obj: object
    path: str
    array: int
    result: object
    fill: InPlace | None = None
    in_sequence: bool = False
    is_view: bool = False  # Whether `match.views` chooses between filling and replacing it.


class ArrayPairs:
    """The live arrays that a pass has visited. Keys are `View.identity`, unless stated.

    Attributes:
        unpaired: The path of each live array that was not saved.
        shaped: The shape that each lazy array is going to get, by the array's `id`.
        has_abstract: Whether any live array was abstract, with a shape but no values.
        kept: For each array that `keep_live` covers, the path that was kept.
        resized: The saved shape of each array that is going to be resized.
        resizings: How often a resized array has been visited. A tied one counts at each of its
            paths.
        reshapings: The changes of shape that `resize=` has allowed by path.
        weights: The weights that are going to be filled, each with its path and its saved array.
    """

    def __init__(self) -> None:
        self.pairs: dict[Hashable, ArrayPair] = {}
        self.unpaired: dict[Hashable, str] = {}
        self.shaped: dict[int, Shape] = {}
        self.kept: dict[Hashable, str] = {}
        self.resized: dict[Hashable, Shape] = {}
        self.resizings = 0
        self.reshapings: set[Reshaping] = set()
        self.has_abstract = False
        self.unpaired_abstract: set[Hashable] = set()
        self.weights: list[tuple[object, str, int]] = []

    def pair(self, obj: object, view: View, array: int, path: str) -> None:
        """Record a pair of arrays without planning a fill, which the caller does."""
        self.pairs.setdefault(view.identity, ArrayPair(obj, path, array, obj))


class ViewState:
    """What `match.views` has found out during a pass. A *base* is an array's underlying buffer.

    Attributes:
        bases: The `View.base` of each array that is certainly going to be filled.
        viewed: The `View.base` of each other view.
        waiting: The views for which the choice between filling and replacing is made after the
            walk.
        replaced: The paths of the views that are going to be replaced, except items of sequences.
        moved: For each `_Candidate.kind`, the bases in which such a view has moved since the save.
        sequence: The path of the outermost sequence that the walk is in.
        in_models: The cached result of each adapter's `variables_in_process`.
    """

    def __init__(self) -> None:
        self.bases: set[Hashable] = set()
        self.viewed: set[Hashable] = set()
        self.waiting: list[Any] = []
        self.replaced: list[str] = []
        self.moved: dict[Hashable, set[Hashable]] = defaultdict(set)
        self.sequence = ""
        self.in_models: dict[ArrayAdapter, Set[Hashable]] = {}
        self.lenders, self.files = NumpyBufferFinder(), MappedFiles()

    def reaches(self, base: Hashable) -> bool:
        """Whether any matched array lies in the underlying buffer `base`."""
        return base in self.bases or base in self.viewed


class MatchState:
    """The plan that one pass builds, and everything else that it finds.

    Matching modules call it `m`. No live object changes until the plan is applied.

    Attributes:
        restored: The live paths that are going to get a saved value.
        settled: Live paths that count as restored but are not listed in `RestoreStatus`, such as
            those that `keep_live=` covers.
        containers: The live objects that were matched child by child.
        new_objects: The objects that a late pass has found for pending values, by path.
        reserved: Saved edges that are matched separately, and that their parent must skip. For
            example, `Checkpoint(root, step=...)` reserves `step` so that `root` does not take it.
        made_nodes: The object or recipe for each saved node by index, so that shared nodes stay
            shared.
        made_arrays: The same for saved arrays.
        visited: What the matcher knows of each live container and object, by its `id`.
        in_columns: The sorted addresses of the live objects that are filled from columns.
        models: The paths of the live modules that are not inside another module.
        patterns_used: The `keep_live` patterns that have matched.
        in_sequence: Whether the walk is now inside a list, a tuple or a deque.
        in_resized: Whether the walk is now inside a collection that takes the saved keys or length.
            Nothing in such a collection can stay pending.
        in_variables: Whether the walk is now in a container for which `holds_variables` is true.
        required: Whether, at this point of the walk, a live value that was not saved is an error.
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
        self.settled: list[str] = []
        self.missing: list[Missing] = []
        self.problems: list[Problem] = []
        self.containers: list[MatchedContainer] = []
        self.optimizers: dict[str, OptimizerPairing] = {}
        self.schedulers: list[SchedulerState] = []
        self.new_objects: dict[str, object] = {}
        self.reserved: set[Edge] = set()
        self.made_nodes: dict[int, object] = {}
        self.made_arrays: dict[int, object] = {}
        self.visited: dict[int, Any] = {}
        self.in_columns: Array = np.empty(0, np.int64)
        self.skipped_unsaved: list[str] = []
        self._needed_unsaved: list[str] = []
        self.models: list[str] = []
        self.patterns_used: set[str] = set()
        self.in_sequence = self.in_resized = self.in_variables = False
        self.required = not kind.late
        # Whether `keep_live=` or `rename=` may apply to a part of a state that is loaded whole.
        self.has_path_rules = bool(rules.kept) or rules.rename is not None
        # New values are built after the walk, and optimizers are matched after that, since both
        # need to know which objects were paired.
        self._builds: deque[tuple[Callable[[], None], bool]] = deque()
        self._slots: deque[tuple[Callable[[], None], bool]] = deque()

    def finish(self) -> None:
        """Run the steps that were put off until the end of the walk."""
        while queue := self._builds or self._slots:
            step, self.required = queue.popleft()
            step()
        self.restored += [m.path for m in self.missing if m.identity in self.arrays.pairs]
        self.missing = [m for m in self.missing if m.identity not in self.arrays.pairs]
        self.plan.warnings += [
            DeferredWarning("restored-as-data", mismatch.lost_class(lost))
            for lost in self.classes.lost
        ]
        if self._needed_unsaved:
            warning = DeferredWarning(
                "state-not-saved", mismatch.not_in_file, paths=self._needed_unsaved, once=True
            )
            self.plan.warnings.append(warning)

    def discard_plan(self) -> None:
        """Drop the plan's steps. They refer back to this state, and would keep objects alive."""
        self.plan.loads.clear()
        self.plan.changes.clear()
        self._builds.clear()
        self._slots.clear()
        self.views.waiting.clear()

    def reached(self) -> set[int]:
        """Return the `id` of each live container, object and array that the plan covers."""
        objects = [container.obj for container in self.containers]
        objects += [step.obj for step in self.plan.loads] + [step.obj for step in self.plan.fills]
        return set(map(id, objects))

    def value(self, stored: Key, like: object = None) -> object:
        """Decode an immutable value or a key. If `like` is an enum member, use its class."""
        return values.decode(stored, lambda name: self.find_class(name, like), lambda _: True)

    def find_class(self, name: str, like: object) -> type | None:
        """Return the class to use for a stored class name, or `None` to build plain data."""
        return type(like) if isinstance(like, Enum) else self.classes.find(name)

    def after_builds(self, step: Callable[[], None]) -> None:
        """Put a step off until all `after_walk` steps have run."""
        self._slots.append((step, self.required))

    def after_walk(self, step: Callable[[], None]) -> None:
        """Put a step off until every live object has been paired."""
        self._builds.append((step, self.required))

    def locate(self, path: str, default: Edge | None) -> Edge | None:
        """Return the saved edge that `rename=` maps a live path to, or else `default`."""
        saved = self.rules.saved_path(path)
        if saved is None:
            return default
        if (route := self.graph.route(saved)) is None:
            self.fetch.expand_along(saved)
            route = self.graph.route(saved)
        if (
            route is None
            and saved != NOWHERE
            and not (self.kind.late or callable(self.rules.rename))
        ):
            self.plan.warnings.append(
                DeferredWarning(
                    "pattern-unmatched",
                    f"rename sends {path!r} to {saved!r}, which was not saved.",
                    paths=[path],
                )
            )
        return self.follow(route)

    def follow(self, route: list[Edge] | None) -> Edge | None:
        """Return the last edge of a `SavedGraph.route`, and mark the edges before it as `OPEN`."""
        for edge in (route or ())[:-1]:
            self.claims.mark(edge, OPEN)
        return route[-1] if route else None

    def claim(self, edge: Edge, path: str) -> None:
        """Record that everything under a saved edge is restored into the live object at `path`."""
        self.claims.of(edge.node)[edge.position] = DONE
        self.restored.append(path)

    def skip_restored_by_newer(self, given: object, edge: Edge, path: str) -> None:
        """Count a live object as restored, but keep the values that a newer restore gave it."""
        self.claim(edge, path)
        adapter, obj = registry.resolve(given, path)
        if isinstance(adapter, ArrayAdapter) and (array := self.graph.array_at(edge)) is not None:
            self.arrays.pair(obj, adapter.view(obj), array, path)  # Its optimizer state needs this.

    def enter_module(self, path: str) -> None:
        """Record that the walk has reached a module."""
        if not (self.models and paths.is_under(path, self.models[-1])):
            self.models.append(path)

    def is_kept_live(self, path: str) -> bool:
        """Whether `keep_live=` covers a path."""
        found = self.rules.kept.covering(path) if self.rules.kept else ()
        self.patterns_used.update(found)
        return bool(found)

    def keeps_live_value(self, path: str) -> bool:
        """Whether `keep_live=` or `rename={path: None}` excludes a path from the restore.

        If so, this also records the path as kept or as missing.
        """
        if not self.has_path_rules:
            return False
        if self.is_kept_live(path):
            self.settled.append(path)
            return True
        if unsaved := self.rules.leaves_alone(path):
            self.add_missing(path, "value")
        return unsaved

    def skip_unsaved(self, path: str, *, warn: bool = False) -> None:
        """Let a live value that was not saved stay as it is, without a mismatch.

        This is for state that older checkpoints lack. Pass `warn` if the run depends on it.
        """
        self.settled.append(path)
        (self._needed_unsaved if warn else self.skipped_unsaved).append(path)

    def add_missing(self, path: str, what: str, identity: Hashable = None) -> None:
        """Record a live value that was not saved."""
        self.missing.append(Missing(path, what, identity, self.required))

    def add_mismatch(self, path: str, what: str, saved: Entry, remedy: str = "") -> None:
        """Record a live value whose saved value has another shape, dtype or kind."""
        text = f"live {what}, saved {mismatch.describe(self.graph, saved)}"
        self.problems.append(Problem(path, text, remedy))

    def add_tie_conflict(self, path: str, first: str) -> None:
        """Record a mismatch for a live object whose two paths have different saved values."""
        text = f"is tied to {first or 'the root'}, but the two were saved with different values"
        self.problems.append(Problem(path, text, mismatch.UNTIE))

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
