"""One restore, from its first match until the last pending value has found its object."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from keepstep.errors import MismatchError, UnsupportedError, listed, warn
from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, ContainerAdapter
from keepstep.graph.walking import walking
from keepstep.manifest import paths
from keepstep.manifest.saved import ROOT, Edge, SavedGraph
from keepstep.manifest.schema import ArrayRef, NodeRef
from keepstep.match import checks
from keepstep.match.apply import apply
from keepstep.match.containers import child_edge
from keepstep.match.ledger import Ledger, MatchedContainer, reference
from keepstep.match.matcher import Matcher
from keepstep.match.plan import Fetch, make, make_checked
from keepstep.match.rules import Rules
from keepstep.match.schedulers import SchedulerState
from keepstep.pending.provisional import Provisional


class _Anchor(NamedTuple):
    ref: "weakref.ref[Any]"
    edge: Edge | None
    path: str


class Restoration:
    """Matches and applies, at first and whenever more live objects may have appeared.

    It refers to live objects only weakly, so it keeps none of them alive.

    Attributes:
        open: Whether it still holds its files, for values that may yet be claimed.
        quiet: Whether the user expects values to stay pending.
        on_close: Called once, when it stops being open.
    """

    def __init__(self, source: str, graph: SavedGraph, fetch: Fetch, rules: Rules) -> None:
        self.source, self.graph, self.fetch, self.rules = source, graph, fetch, rules
        self.ledger = Ledger()
        self.open, self.quiet, self.warned = True, False, False
        self.on_close: Callable[[Restoration], None] = lambda _: None
        self.lock = threading.RLock()
        self.provisional = Provisional(graph, fetch)
        self._anchors: dict[int, _Anchor] = {}
        self._needed: set[int] = set()
        self._frontier: set[int] = set()
        self._unwatched: set[int] = set()
        self._schedulers: list[SchedulerState] = []
        self._not_loaded: list[str] = []
        self._unused: list[str] = []
        self._busy = False

    def start(
        self, root: Any, *, verify_pending: bool = False
    ) -> tuple[Any, list[MatchedContainer]]:
        """Restore all that exists now. Returns the root or its replacement, and its containers."""
        try:
            with self._matching(late=False) as m:
                result = m.visit(root, m.locate("", ROOT), "")
                m.finish()
                checks.check(m, self.source, root)
                checks.note_hollow(m)
                self._apply(m, verify_pending)
                return make_checked(result), m.opened
        except BaseException:
            self.close()
            raise

    def scan(
        self, *, quick: bool = False, final: bool = True, saving: bool = False
    ) -> list[MatchedContainer]:
        """Give pending values to objects that have appeared. A quick scan skips settled parts."""
        with self.lock:
            if self._busy or not self.open:
                return []
            with self._matching(late=True) as m:
                m.final, m.frontier = final, self._frontier if quick else None
                for anchor in list(self._anchors.values()):
                    if (obj := anchor.ref()) is not None and not m.has_visited(obj):
                        m.visit(obj, anchor.edge, anchor.path)
                m.finish()
                try:
                    checks.check(m, self.source)
                except MismatchError:
                    checks.reject(m)  # It has been said once. Saves and steps can go on.
                    raise
                checks.note_too_late(m, saving)
                self._apply(m)
                return m.opened

    def offer(self, holder: Any, key: str, child: Any, *, provisional: bool = False) -> Any:
        """Give pending values to a child that is being attached. Returns what to attach."""
        with self.lock:
            if self._busy or not self.anchors(holder):
                return child
            anchor, segment = self._anchors[id(holder)], paths.spell(key)
            path = paths.join(anchor.path, segment)
            if path in self.ledger.restored:
                return child
            with self._matching(late=True) as m:
                m.final = False
                edge = m.locate(path, child_edge(m, anchor.edge, key, segment, flat=False))
                if edge is None and self.rules.rename is None:
                    return child
                self.ledger.rejected.pop(path, None)
                adapter, _ = registry.resolve(holder, anchor.path)
                typed = not isinstance(adapter, ContainerAdapter) or adapter.typed
                result = m.visit(child, edge, path, typed)
                for pairing in self.ledger.optimizers.values():
                    if pairing.unsure and self.anchors(optimizer := pairing.optimizer()):
                        m.visit(optimizer, *self._anchors[id(optimizer)][1:])
                m.finish()
                checks.check(m, self.source)
                self._apply(m)
                if provisional:
                    self.provisional.add(m.arrays.weights())
                return make(result)

    def settle(self, *, stepping: bool = False) -> None:
        """Make final what was delivered through hooks. See `Provisional`."""
        with self.lock:
            if self.provisional and not self._busy:
                with self._working():
                    self.provisional.settle(stepping)

    @property
    def blind(self) -> bool:
        """Whether values wait under a plain container, to which no hook sees anything added."""
        return not self._unwatched.isdisjoint(self._frontier)

    def anchors(self, obj: Any) -> bool:
        """Whether the object is one under which values can be delivered."""
        anchor = self._anchors.get(id(obj))
        return anchor is not None and anchor.ref() is obj

    def awaits(self, obj: Any) -> bool:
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

    def missing(self, root: Any) -> list[str]:
        """The live paths, as they are now, that have been given nothing."""
        with self.lock:
            return checks.live_paths(root, self.ledger) + self._not_loaded

    def warn_once(self, carried: bool) -> None:
        """Say what is still pending, unless that is expected or has been said."""
        if not (self.quiet or self.warned) and (pending := self.pending()):
            self.warned = True
            fate = "They are carried into later saves" if carried else "They were not restored"
            warn(
                f"{self.source} has values that no live object has claimed: {listed(pending)}. "
                f"{fate}. If they are not needed, call expect_partial() on the restore's status."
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
    def _matching(self, *, late: bool) -> Iterator[Matcher]:
        m = Matcher(self.graph, self.fetch, self.rules, self.ledger, late=late)
        try:
            with self._working():
                yield m
        finally:
            m.release()

    @contextmanager
    def _working(self) -> Iterator[None]:
        self._busy = True
        try:
            with walking():
                yield
        except RecursionError:
            raise UnsupportedError(
                f"The objects to restore from {self.source} nest too deeply."
            ) from None
        finally:
            self._busy = False
        if not self._needed and not self.provisional:
            self.close()

    def _apply(self, m: Matcher, verify_pending: bool = False) -> None:
        ledger, graph = self.ledger, self.graph
        if m.late and not (m.restored or m.whole or m.plan.changes or m.arrivals):
            return
        pending: list[int] = []
        if verify_pending:
            below = (graph.reach(graph.at(edge)) for edge, _, _ in m.claims.unclaimed(graph))
            pending = [e.index for entries in below for e in entries if type(e) is ArrayRef]
        left = apply(
            m.plan, graph.arrays, self.fetch, partial_ok=self.rules.partial, pending=pending
        )
        m.claims.commit()
        ledger.restored |= dict.fromkeys(m.whole, False) | dict.fromkeys(m.restored, True)
        ledger.optimizers |= m.optimizers
        ledger.weights |= {path: id(obj) for obj, path, _ in m.arrays.weights()}
        self._schedulers += m.schedulers
        for scheduler in self._schedulers:
            scheduler.realign(ledger.optimizers)
        self._not_loaded += left.missing
        self._unused += left.unused
        self._track(m)

    def _track(self, m: Matcher) -> None:
        """Work out under which live objects values are still pending, and watch those."""
        graph = self.graph
        self._frontier = {
            node
            for edge, _, above in self.ledger.claims.unclaimed(graph)
            if any(graph.leaves(graph.at(edge), ""))
            for node in above
        }
        if not self._frontier:
            self._needed.clear()
            return
        for obj, edge, path in m.opened:
            if not self.anchors(obj):
                try:
                    self._anchors[id(obj)] = _Anchor(self._watch(obj), edge, path)
                except TypeError:  # Dicts and lists are reached through what holds them.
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

    def _watch(self, obj: Any) -> "weakref.ref[Any]":
        key, exiting = id(obj), sys.is_finalizing  # At exit, modules may be gone before objects.

        def gone(_: object) -> None:
            self._needed.discard(key)
            if not (self._needed or self._busy or exiting()):
                self.close()

        return weakref.ref(obj, gone)
