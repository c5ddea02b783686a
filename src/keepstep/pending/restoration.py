"""The state of one restore, which lasts until its last pending value has been delivered.

A *pass* is one round of matching, verifying and applying. The first pass is the `restore` call
itself, and each later pass delivers pending values to objects that were created since.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter, ContainerAdapter, NamedVariable
from keepstep.manifest import paths
from keepstep.manifest.saved import Edge, SavedGraph
from keepstep.manifest.schema import NodeRef
from keepstep.match import validation
from keepstep.match.apply import apply, verify
from keepstep.match.containers import child_edge
from keepstep.match.ledger import Ledger, MatchedContainer, NewerRestores, reference
from keepstep.match.match_state import MatchState, Pass
from keepstep.match.matcher import Matcher
from keepstep.match.plan import Fetch, make
from keepstep.match.rules import Rules
from keepstep.match.schedulers import SchedulerState
from keepstep.match.unrestored import unrestored_paths
from keepstep.pending.carry_over import CarryOver
from keepstep.pending.provisional import Provisional
from keepstep.runtime import nesting
from keepstep.runtime.errors import MismatchError, UnsupportedError, listed
from keepstep.runtime.walking import walking
from keepstep.runtime.warnings import current_scope
from keepstep.storage.store import DeletedFileError


class _Anchor(NamedTuple):
    """A weak reference to a matched live container, with its saved edge and its path."""

    ref: "weakref.ref[object]"
    edge: Edge | None
    path: str


class Restoration:
    """Tracks what a restore has done, and delivers pending values as live objects appear.

    It refers to live objects only weakly, so it keeps none of them alive.

    Attributes:
        open: Whether it can still deliver pending values.
        expects_partial: Whether the user has called `expect_partial()`.
        is_quiet: Whether pending values cause no warning, although they are kept.
        carry_overs: The `CarryOver` of each unfinished save that is copying pending values from
            this restore's checkpoint.
        on_close: A callback for when it closes.
        earlier: The other restores that were open when this one began.
    """

    def __init__(self, source: str, graph: SavedGraph, fetch: Fetch, rules: Rules) -> None:
        self.earlier: weakref.WeakSet[Restoration] = weakref.WeakSet()
        self.source, self.graph, self.fetch, self.rules = source, graph, fetch, rules
        self.ledger = Ledger()
        self.open, self.expects_partial, self.is_quiet = True, False, False
        # Values may be delivered long after the manager's call, and `harmless=` still applies.
        self._warnings = current_scope().fresh()
        self.on_close: Callable[[Restoration], None] = lambda _: None
        self.lock = threading.RLock()
        self.carry_overs: weakref.WeakSet[CarryOver] = weakref.WeakSet()
        self.provisional = Provisional(graph, fetch)
        self._anchors: dict[int, _Anchor] = {}
        # The `id`s of the anchors that may yet receive a pending value.
        self._waiting_anchors: set[int] = set()
        # The indices of the saved nodes that have a pending value somewhere under them.
        self._frontier: set[int] = set()
        # Plain dicts and lists allow no weak reference, so they cannot be anchors. These two sets
        # have the indices of their saved nodes, and the `id`s of the live containers.
        self._unwatched: set[int] = set()
        self._plain_containers: set[int] = set()
        self._schedulers: list[SchedulerState] = []
        # The paths that `load_state_dict` calls have reported as missing, and as unused.
        self._not_loaded: list[str] = []
        self._unused: list[str] = []
        self._busy = False

    @contextmanager
    def matching(self, kind: Pass) -> Iterator[Matcher]:
        """Start a pass, and yield its `Matcher`.

        The caller matches, verifies and applies inside the `with` block.
        """
        state = MatchState(self.graph, self.fetch, self.rules, self.ledger, kind)
        work = nesting.Restoring(self.source, lambda: state.reached() | self._anchors.keys())
        try:
            with self._working(), nesting.doing(work):
                yield Matcher(state)
        finally:
            state.discard_plan()

    def apply(self, m: MatchState, checked: frozenset[int]) -> None:
        """Apply the verified plan of a pass, and record what is restored and what is still pending.

        `checked` is the result of `verify`: the saved arrays whose checksums have been verified.
        """
        ledger, partial_ok = self.ledger, self.rules.partial
        left = apply(m.plan, self.graph.arrays, self.fetch, checked, partial_ok=partial_ok)
        m.claims.commit()
        for restoration in self.earlier:
            if restoration.open:
                _record_newer_restore(m, restoration.ledger.newer_restores)
        ledger.restored |= dict.fromkeys(m.settled, False) | dict.fromkeys(m.restored, True)
        ledger.optimizers |= m.optimizers
        ledger.weights |= {path: id(obj) for obj, path, _ in m.arrays.weights}
        self._schedulers += m.schedulers
        for scheduler in self._schedulers:
            scheduler.realign(ledger.optimizers)
        self._not_loaded += left.missing
        self._unused += left.unused
        self._track(m)

    def scan(self, *, quick: bool = False, final: bool = True) -> None:
        """Look for objects that were created since the last pass, and deliver their pending values.

        Args:
            quick: Search only the containers that have pending values under them. This can miss a
                new object that `rename=` maps to a saved path elsewhere.
            final: Whether to pair an optimizer's parameters with the saved ones by name or position
                now, instead of waiting for their model to appear.
        """
        with self.lock:
            kind = Pass(late=True, final=final, frontier=self._frontier if quick else None)
            self._deliver(self._live_anchors(), kind, saving=False)

    def deliver_before_save(self, within: Set[int] | None) -> list[MatchedContainer]:
        """Deliver pending values to the objects that are about to be saved.

        Return the containers among them that this restore matches.

        Args:
            within: The `id` of each object in the save, or `None` if the save has the same root
                object as this restore.
        """
        with self.lock:
            self.confirm_provisional(within=within)
            starts = self._live_anchors()
            if within is not None:
                if not self._plain_containers.isdisjoint(within):
                    starts = self._all_containers()
                starts = [start for start in starts if id(start.obj) in within]
            return self._deliver(starts, Pass(late=True), saving=True) if starts else []

    def offer(self, holder: object, key: str, child: object, *, provisional: bool = False) -> Any:
        """Deliver pending values to a child before it is attached. See `open_restores.offer`."""
        with self.lock:
            if self._busy or not self.is_anchor(holder):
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
                        if pairing.unsure and self.is_anchor(optimizer := pairing.optimizer()):
                            matcher.visit(optimizer, *self._anchors[id(optimizer)][1:])
                    m.finish()
                    validation.check(m, self.source)
                self._apply_late(m)
                if provisional:
                    self.provisional.add(m.arrays.weights)
                with walking():
                    child = make(result)
            return child

    def confirm_provisional(
        self, *, stepping: bool = False, within: Set[int] | None = None
    ) -> None:
        """Restore again any new weight that an initializer overwrote. See `Provisional.confirm`."""
        with self.lock:
            if self.provisional and self.open and not self._busy:
                with self._working():
                    self.provisional.confirm(stepping, within)

    def expect_partial(self) -> None:
        """Record that the user expects some saved values to go unused.

        Pending values then cause no warning and are not carried into later saves, and the files are
        closed. They are still delivered to new objects for as long as they can be read.
        """
        with self.lock:
            self.expects_partial = True
            if self.open:
                self.fetch.release(self.ledger.claims.unclaimed_arrays(self.graph))

    def is_root(self, obj: object) -> bool:
        """Whether `obj` is the top-level object of this restore, such as the `Checkpoint`."""
        return self.is_anchor(obj) and next(iter(self._anchors)) == id(obj)

    @property
    def has_unwatched_pending(self) -> bool:
        """Whether values are pending under a plain dict or list, which no hook watches."""
        return not self._unwatched.isdisjoint(self._frontier)

    def is_anchor(self, obj: object) -> bool:
        """Whether `obj` is a matched container in which this restore looks for new objects."""
        anchor = self._anchors.get(id(obj))
        return anchor is not None and anchor.ref() is obj

    def has_pending(self, obj: object) -> bool:
        """Whether any value is pending under the object."""
        return id(obj) in self._waiting_anchors and self.is_anchor(obj)

    def waits_only_under(self, ids: set[int]) -> bool:
        """Whether every pending value belongs under one of the objects with these `id`s."""
        return self._waiting_anchors <= ids

    def pending(self) -> list[str]:
        """Return the saved paths that no live object has claimed."""
        with self.lock:
            return [path for path, _ in self.ledger.claims.pending(self.graph)] + self._unused

    def restored(self) -> list[str]:
        """Return the live paths that have been restored."""
        hidden = set(self._unused)
        return [p for p, shown in self.ledger.restored.items() if shown and p not in hidden]

    def missing(self, root: object) -> list[str]:
        """Return the paths now under `root` that have not been restored."""
        with self.lock:
            unrestored = unrestored_paths(root, self.ledger, self.graph)
            return unrestored + self._not_loaded

    def may_warn_of_unclaimed(self) -> bool:
        """Whether pending values are unexpected, and have not been warned about yet."""
        return not (
            self.expects_partial or self.is_quiet or self._warnings.has_warned("unclaimed-values")
        )

    def warn_of_unclaimed(self, carried: bool) -> None:
        """Warn once about the values that are still pending.

        `carried` chooses the wording: the values are carried into later saves, or were never
        restored.
        """
        if self.may_warn_of_unclaimed():
            fate = "They are carried into later saves" if carried else "They were not restored"
            self._warnings.warn(
                "unclaimed-values",
                lambda paths: (
                    f"{self.source} has values that no live object has claimed: {listed(paths)}. "
                    f"{fate}. If they are not needed, call expect_partial() on the restore's "
                    "status."
                ),
                paths=self.pending(),
                once=True,
            )

    def close(self) -> None:
        """Release the files and the objects. Pending values are never delivered after this."""
        with self.lock:
            if self.open:
                self.open = False
                self._anchors.clear()
                self._waiting_anchors.clear()
                self._schedulers.clear()
                self.ledger.arrays.clear()
                self.fetch.close()
                self.on_close(self)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Run a block of this restore's work, during which hooks cannot re-enter the restore.

        Afterwards, close the restore if it has nothing left to deliver or to check.
        """
        try:
            self._busy = True
            with self._warnings.active():
                yield
        except RecursionError:
            raise UnsupportedError(
                f"The objects to restore from {self.source} nest too deeply."
            ) from None
        except DeletedFileError:
            if not self.expects_partial:
                raise
            self.close()
            self._warnings.warn(
                "pending-values-lost",
                lambda paths: (
                    f"{self.source} was deleted after expect_partial() closed it, so objects "
                    f"created since then keep their own values in place of {listed(paths)}. Build "
                    "them before calling expect_partial(), or restore a later checkpoint."
                ),
                paths=self.pending(),
            )
        finally:
            self._busy = False
        if not self._waiting_anchors and not self.provisional:
            self.close()

    def _live_anchors(self) -> list[MatchedContainer]:
        anchors = [MatchedContainer(a.ref(), a.edge, a.path) for a in list(self._anchors.values())]
        return [anchor for anchor in anchors if anchor.obj is not None]

    def _all_containers(self) -> list[MatchedContainer]:
        """Return the anchors, and the plain dicts and lists that are now under them."""
        if self._busy or not self.open:
            return []
        with self.matching(Pass(late=True)) as matcher, walking():
            _visit_all(matcher, self._live_anchors())
        return matcher.state.containers

    def _deliver(
        self, starts: list[MatchedContainer], kind: Pass, *, saving: bool
    ) -> list[MatchedContainer]:
        """Run a later pass from the containers in `starts`, and return all containers it matched.

        `saving` says that a save has asked for the pass, which affects only the warnings.
        """
        if self._busy or not self.open:
            return []
        with self.matching(kind) as matcher:
            m = matcher.state
            with walking():
                _visit_all(matcher, starts)
                m.finish()
                try:
                    validation.check(m, self.source)
                except MismatchError:
                    validation.reject(m)  # Raise only once, so that saves and steps can go on.
                    raise
                validation.warn_of_late_delivery(m, saving)
            self._apply_late(m)
        return m.containers

    def _apply_late(self, m: MatchState) -> None:
        """Verify and apply the plan of a later pass, if the pass has found anything."""
        if m.restored or m.settled or m.plan.changes or m.new_objects:
            self.apply(m, verify(m.plan, self.graph.arrays, self.fetch))

    def _track(self, m: MatchState) -> None:
        """After a pass, make its containers anchors, and find those that have pending values."""
        graph = self.graph
        self._frontier = {
            node
            for unclaimed in self.ledger.claims.unclaimed(graph)
            if any(unclaimed.values(graph))
            for node in unclaimed.above
        }
        if not self._frontier or not self.open:
            self._waiting_anchors.clear()
            return
        for obj, edge, path in m.containers:
            if not self.is_anchor(obj):
                try:
                    self._anchors[id(obj)] = _Anchor(self._watch(obj), edge, path)
                except TypeError:  # Dicts and lists are reached through what holds them.
                    self._plain_containers.add(id(obj))
                    if edge is not None and type(entry := graph.at(edge)) is NodeRef:
                        self._unwatched.add(entry.index)
        for identity, pair in m.arrays.pairs.items():
            adapter = registry.resolve(pair.obj, pair.path)[0]
            if isinstance(adapter, ArrayAdapter):
                self.ledger.arrays[id(pair.obj)] = reference(pair.obj), pair.path, pair.array
            if isinstance(adapter, NamedVariable) and identity != id(pair.obj):
                self.ledger.wrappers[identity] = id(pair.obj)
        self._waiting_anchors = {
            key for key, anchor in self._anchors.items() if self._is_needed(anchor)
        }

    def _is_needed(self, anchor: _Anchor) -> bool:
        """Whether an anchor is alive and may yet receive a value. With `rename=`, all may."""
        entry = None if anchor.edge is None else self.graph.at(anchor.edge)
        above_pending = type(entry) is NodeRef and entry.index in self._frontier
        return anchor.ref() is not None and (above_pending or self.rules.rename is not None)

    def _watch(self, obj: object) -> "weakref.ref[object]":
        """Return a weak reference that closes the restore once all needed anchors are gone."""
        key, exiting = id(obj), sys.is_finalizing  # At exit, modules may be gone before objects.

        def gone(_: object) -> None:
            self._waiting_anchors.discard(key)
            if not (self._waiting_anchors or self._busy or exiting()):
                self.close()

        return weakref.ref(obj, gone)


def _visit_all(matcher: Matcher, starts: list[MatchedContainer]) -> None:
    for obj, edge, path in starts:
        if not matcher.has_visited(obj):
            matcher.visit(obj, edge, path)


def _record_newer_restore(m: MatchState, newer_restores: NewerRestores) -> None:
    """Add what this pass has restored to an older restore's `newer_restores` record.

    The older restore then does not overwrite those objects with its own pending values.
    """
    objects = [pair.obj for pair in m.arrays.pairs.values()]
    objects += [step.obj for step in m.plan.loads]
    objects += [pairing.optimizer() for pairing in m.optimizers.values()]
    for obj in objects:
        newer_restores.add(obj)
    containers = {container.path: container.obj for container in m.containers}
    for path in (*m.restored, *m.settled):
        above, _, segment = path.rpartition("/")
        if segment and above in containers:
            newer_restores.add(containers[above], segment)
