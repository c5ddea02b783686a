"""One restore, from its first match until the last pending value has found its object."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, ContainerAdapter
from keepstep.graph.walking import walking
from keepstep.manifest import paths
from keepstep.manifest.saved import Edge, SavedGraph
from keepstep.manifest.schema import NodeRef
from keepstep.match import checks, overtaking
from keepstep.match.apply import apply, verify
from keepstep.match.containers import child_edge
from keepstep.match.ledger import Ledger, MatchedContainer, reference
from keepstep.match.matcher import Matcher
from keepstep.match.plan import Fetch, make
from keepstep.match.rules import Rules
from keepstep.match.schedulers import SchedulerState
from keepstep.match.state import MatchState, Pass
from keepstep.match.unrestored import unrestored_paths
from keepstep.pending.graft import PendingGraft
from keepstep.pending.provisional import Provisional
from keepstep.runtime import nesting
from keepstep.runtime.errors import MismatchError, UnsupportedError, listed
from keepstep.runtime.warnings import warn
from keepstep.storage.store import DeletedFileError


class _Anchor(NamedTuple):
    """A live container under which pending values can be delivered, held weakly."""

    ref: "weakref.ref[Any]"
    edge: Edge | None
    path: str


class Restoration:
    """What a restore has done so far. It delivers pending values as live objects appear.

    It refers to live objects only weakly, so it keeps none of them alive.

    Attributes:
        open: Whether it still holds its files, for values that may yet be claimed.
        quiet: Whether the user expects values to stay pending.
        grafts: Those of the saves under way that are reading pending values.
        on_close: Called once, when it stops being open.
        earlier: The restores that were open when it began.
    """

    def __init__(self, source: str, graph: SavedGraph, fetch: Fetch, rules: Rules) -> None:
        self.earlier: weakref.WeakSet[Restoration] = weakref.WeakSet()
        self.source, self.graph, self.fetch, self.rules = source, graph, fetch, rules
        self.ledger = Ledger()
        self.open, self.quiet, self.warned = True, False, False
        self.on_close: Callable[[Restoration], None] = lambda _: None
        self.lock = threading.RLock()
        self.grafts: weakref.WeakSet[PendingGraft] = weakref.WeakSet()
        self.provisional = Provisional(graph, fetch)
        self._anchors: dict[int, _Anchor] = {}
        self._needed: set[int] = set()
        self._frontier: set[int] = set()
        # Dicts and lists allow no weak reference. These are their saved nodes, and their `id`s.
        self._unwatched: set[int] = set()
        self._plain_containers: set[int] = set()
        self._schedulers: list[SchedulerState] = []
        self._not_loaded: list[str] = []
        self._unused: list[str] = []
        self._busy = False

    @contextmanager
    def matching(self, kind: Pass) -> Iterator[Matcher]:
        """A block for one pass: matching, and then perhaps `verify` and `apply`."""
        state = MatchState(self.graph, self.fetch, self.rules, self.ledger, kind)
        work = nesting.Restoring(self.source, lambda: state.reached() | self._anchors.keys())
        try:
            with self._working(), nesting.doing(work):
                yield Matcher(state)
        finally:
            state.drop_steps()

    def apply(self, m: MatchState, checked: frozenset[int]) -> None:
        """Carry out a pass whose plan has been verified, and note what is still pending."""
        ledger, partial_ok = self.ledger, self.rules.partial
        left = apply(m.plan, self.graph.arrays, self.fetch, checked, partial_ok=partial_ok)
        m.claims.commit()
        for restoration in self.earlier:
            if restoration.open:
                overtaking.note(m, restoration.ledger.overtaken)
        ledger.restored |= dict.fromkeys(m.whole, False) | dict.fromkeys(m.restored, True)
        ledger.optimizers |= m.optimizers
        ledger.weights |= {path: id(obj) for obj, path, _ in m.arrays.weights}
        self._schedulers += m.schedulers
        for scheduler in self._schedulers:
            scheduler.realign(ledger.optimizers)
        self._not_loaded += left.missing
        self._unused += left.unused
        self._track(m)

    def scan(self, *, quick: bool = False, final: bool = True) -> None:
        """Give pending values to objects that have appeared.

        Args:
            quick: Look only where values are pending, and not for renamed paths elsewhere.
            final: As in `Pass`.
        """
        with self.lock:
            kind = Pass(late=True, final=final, frontier=self._frontier if quick else None)
            self._deliver(self._live_anchors(), kind, saving=False)

    def deliver_before_save(self, within: Set[int] | None) -> list[MatchedContainer]:
        """Give their pending values to the objects of a save, and return its containers.

        Args:
            within: The `id` of each of those objects, or `None` if the save has all of ours.
        """
        with self.lock:
            self.settle(within=within)
            starts = self._live_anchors()
            if within is not None:
                if not self._plain_containers.isdisjoint(within):
                    starts = self._all_containers()
                starts = [start for start in starts if id(start.obj) in within]
            return self._deliver(starts, Pass(late=True), saving=True) if starts else []

    def offer(self, holder: object, key: str, child: Any, *, provisional: bool = False) -> Any:
        """Give pending values to a child that is being attached. Returns what to attach."""
        with self.lock:
            if self._busy or not self.anchors(holder):
                return child
            anchor, segment = self._anchors[id(holder)], paths.spell(key)
            path = paths.join(anchor.path, segment)
            if path in self.ledger.restored:
                return child
            with self.matching(Pass(late=True, final=False)) as matcher:
                m = matcher.state
                edge = m.locate(path, child_edge(m, anchor.edge, key, segment, flat=False))
                if edge is None and self.rules.rename is None:
                    return child
                self.ledger.rejected.pop(path, None)
                adapter, _ = registry.resolve(holder, anchor.path)
                fixed_types = not isinstance(adapter, ContainerAdapter) or adapter.fixed_types
                with walking():
                    result = matcher.visit(child, edge, path, fixed_types)
                    for pairing in self.ledger.optimizers.values():
                        if pairing.unsure and self.anchors(optimizer := pairing.optimizer()):
                            matcher.visit(optimizer, *self._anchors[id(optimizer)][1:])
                    m.finish()
                    checks.check(m, self.source)
                self._apply_late(m)
                if provisional:
                    self.provisional.add(m.arrays.weights)
                with walking():
                    child = make(result)
            return child

    def settle(self, *, stepping: bool = False, within: Set[int] | None = None) -> None:
        """Make final what was delivered through hooks. See `Provisional`."""
        with self.lock:
            if self.provisional and self.open and not self._busy:
                with self._working():
                    self.provisional.settle(stepping, within)

    def expect_partial(self) -> None:
        """Stop warning of pending values, saving them, and holding their files open."""
        with self.lock:
            self.quiet = True
            if self.open:
                self.fetch.release(self.ledger.claims.unclaimed_arrays(self.graph))

    def is_root(self, obj: object) -> bool:
        """Whether the object is the one that was restored into."""
        return self.anchors(obj) and next(iter(self._anchors)) == id(obj)

    @property
    def blind(self) -> bool:
        """Whether values wait under a plain container, to which no hook sees anything added."""
        return not self._unwatched.isdisjoint(self._frontier)

    def anchors(self, obj: object) -> bool:
        """Whether the object is one under which values can be delivered."""
        anchor = self._anchors.get(id(obj))
        return anchor is not None and anchor.ref() is obj

    def awaits(self, obj: object) -> bool:
        """Whether the object is one under which values are pending."""
        return id(obj) in self._needed and self.anchors(obj)

    def waits_only_under(self, ids: set[int]) -> bool:
        """Whether all that is pending is so under these objects."""
        return self._needed <= ids

    def pending(self) -> list[str]:
        """The saved paths that no live object has."""
        with self.lock:
            return [path for path, _ in self.ledger.claims.pending(self.graph)] + self._unused

    def restored(self) -> list[str]:
        """The live paths that have been given a saved value."""
        hidden = set(self._unused)
        return [p for p, shown in self.ledger.restored.items() if shown and p not in hidden]

    def missing(self, root: object) -> list[str]:
        """The live paths, as they are now, that have been given nothing."""
        with self.lock:
            unrestored = unrestored_paths(root, self.ledger, self.graph)
            return unrestored + self._not_loaded

    def warn_once(self, carried: bool) -> None:
        """Say what is still pending, unless that is expected or has been said."""
        if not (self.quiet or self.warned) and (pending := self.pending()):
            self.warned = True
            fate = "They are carried into later saves" if carried else "They were not restored"
            warn(
                "unclaimed-values",
                f"{self.source} has values that no live object has claimed: {listed(pending)}. "
                f"{fate}. If they are not needed, call expect_partial() on the restore's status.",
            )

    def close(self) -> None:
        """Let go of files and objects. What is pending stays so for good."""
        with self.lock:
            if self.open:
                self.open = False
                self._anchors.clear()
                self._needed.clear()
                self._schedulers.clear()
                self.ledger.arrays.clear()
                self.fetch.close()
                self.on_close(self)

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            self._busy = True
            yield
        except RecursionError:
            raise UnsupportedError(
                f"The objects to restore from {self.source} nest too deeply."
            ) from None
        except DeletedFileError:
            if not self.quiet:
                raise
            self.close()
            warn(
                "pending-values-lost",
                f"{self.source} was deleted after expect_partial() let go of it, so objects made "
                f"since then keep their own values in place of {listed(self.pending())}. Build "
                "them before calling expect_partial(), or restore a later checkpoint.",
            )
        finally:
            self._busy = False
        if not self._needed and not self.provisional:
            self.close()

    def _live_anchors(self) -> list[MatchedContainer]:
        anchors = [MatchedContainer(a.ref(), a.edge, a.path) for a in list(self._anchors.values())]
        return [anchor for anchor in anchors if anchor.obj is not None]

    def _all_containers(self) -> list[MatchedContainer]:
        """The anchors, and the plain dicts and lists that are under them now."""
        if self._busy or not self.open:
            return []
        with self.matching(Pass(late=True)) as matcher, walking():
            _visit_all(matcher, self._live_anchors())
        return matcher.state.containers

    def _deliver(
        self, starts: list[MatchedContainer], kind: Pass, *, saving: bool
    ) -> list[MatchedContainer]:
        if self._busy or not self.open:
            return []
        with self.matching(kind) as matcher:
            m = matcher.state
            with walking():
                _visit_all(matcher, starts)
                m.finish()
                try:
                    checks.check(m, self.source)
                except MismatchError:
                    checks.reject(m)  # It has been said once. Saves and steps can go on.
                    raise
                checks.note_too_late(m, saving)
            self._apply_late(m)
        return m.containers

    def _apply_late(self, m: MatchState) -> None:
        if m.restored or m.whole or m.plan.changes or m.arrivals:
            self.apply(m, verify(m.plan, self.graph.arrays, self.fetch))

    def _track(self, m: MatchState) -> None:
        """Work out under which live objects values are still pending, and watch those."""
        graph = self.graph
        self._frontier = {
            node
            for edge, _, above in self.ledger.claims.unclaimed(graph)
            if any(graph.leaves(graph.at(edge), ""))
            for node in above
        }
        if not self._frontier or not self.open:
            self._needed.clear()
            return
        for obj, edge, path in m.containers:
            if not self.anchors(obj):
                try:
                    self._anchors[id(obj)] = _Anchor(self._watch(obj), edge, path)
                except TypeError:  # Dicts and lists are reached through what holds them.
                    self._plain_containers.add(id(obj))
                    if edge is not None and type(entry := graph.at(edge)) is NodeRef:
                        self._unwatched.add(entry.index)
        for pair in m.arrays.pairs.values():
            if isinstance(registry.resolve(pair.obj, pair.path)[0], ArrayAdapter):
                self.ledger.arrays[id(pair.obj)] = reference(pair.obj), pair.path, pair.array
        self._needed = {key for key, anchor in self._anchors.items() if self._is_needed(anchor)}

    def _is_needed(self, anchor: _Anchor) -> bool:
        entry = None if anchor.edge is None else self.graph.at(anchor.edge)
        above_pending = type(entry) is NodeRef and entry.index in self._frontier
        return anchor.ref() is not None and (above_pending or self.rules.rename is not None)

    def _watch(self, obj: object) -> "weakref.ref[Any]":
        key, exiting = id(obj), sys.is_finalizing  # At exit, modules may be gone before objects.

        def gone(_: object) -> None:
            self._needed.discard(key)
            if not (self._needed or self._busy or exiting()):
                self.close()

        return weakref.ref(obj, gone)


def _visit_all(matcher: Matcher, starts: list[MatchedContainer]) -> None:
    for obj, edge, path in starts:
        if not matcher.has_visited(obj):
            matcher.visit(obj, edge, path)
