"""The phases of a restore that follow opening: match, verify and apply.

Matching plans the restore, and verifying reads and checks the data. Only applying changes live
objects. Restoring into objects and loading a new tree differ only in how they match.
"""

from collections.abc import Callable
from functools import partial

from keepstep import pending
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph import registry
from keepstep.manifest import paths
from keepstep.manifest.saved import ROOT
from keepstep.match import keep_live, mismatch, validation
from keepstep.match.apply import verify
from keepstep.match.build import Builder
from keepstep.match.ledger import MatchedContainer
from keepstep.match.match_state import Pass
from keepstep.match.matcher import Matcher
from keepstep.match.plan import Derived, make_all, make_checked
from keepstep.match.rules import Rules
from keepstep.pending import Restoration
from keepstep.restoring import stages
from keepstep.restoring.fetch import CheckpointFetch
from keepstep.restoring.opening import view_all_stages, warn_of_world_size
from keepstep.runtime import log, nesting
from keepstep.runtime.errors import CorruptError, MismatchError, listed
from keepstep.runtime.walking import walking


def restore(
    root: object, fetch: CheckpointFetch, rules: Rules, *, verify_pending: bool = False
) -> Restoration:
    """Restore into live objects, and keep delivering values to objects that are created later.

    With `verify_pending`, also verify the checksums of the arrays that have no live object yet.
    """
    restoration, has_moved = _restoration(fetch, rules), False
    nesting.disturb(root)
    pending.deliver_before_restore()

    def match(matcher: Matcher) -> object:
        result = _match_objects(root, matcher)
        if not has_moved:
            stages.check_unmoved(matcher.state, fetch)
        _validate(root, restoration.source, matcher)
        stages.settle(matcher.state, fetch, has_moved=has_moved)
        return result

    try:
        _, containers = _run(restoration, match, verify_pending)
    except stages.StagesMovedError as moved:
        divided, has_moved = moved.divided, True
    if has_moved:
        view_all_stages(fetch)
        restoration = _restoration(fetch, rules)
        restoration.ledger.divided = divided
        _, containers = _run(restoration, match, verify_pending)
    pending.track(restoration, containers)
    return restoration


def restore_once(root: object, fetch: CheckpointFetch, rules: Rules) -> tuple[object, Restoration]:
    """Restore into the objects that exist now, and deliver nothing to later ones.

    Return `root`, or its replacement if it is immutable, and the closed `Restoration`.
    """
    restoration = _restoration(fetch, rules)

    def match(matcher: Matcher) -> object:
        result = _match_objects(root, matcher)
        _validate(root, restoration.source, matcher)
        return result

    result, _ = _run(restoration, match)
    restoration.close()
    return result, restoration


def build(fetch: CheckpointFetch, select: str, framework: str | None, device: object) -> object:
    """Build a new tree of the values that were saved under the path `select`."""
    stored = fetch.stored

    def match(matcher: Matcher) -> object:
        builder = Builder(stored.graph, matcher.state.plan, framework, device, fetch)
        recipe: object
        if parts := stored.graph.flat_names_under(select):
            recipe = Derived(make_all, {k: builder.build(at, None, k) for k, at in parts.items()})
        else:
            recipe = builder.build(stored.find(select), None, select)
        wanted = (new.array for new in matcher.state.plan.new_arrays)
        mismatch.refuse_unmarked_shards(stored.graph, wanted, stored.path)
        return recipe

    tree, _ = _run(_restoration(fetch, Rules()), match)
    warn_of_world_size(stored, lambda path: paths.is_under(path, select))
    return tree


def warn_of_world_size_after_restore(stored: OpenCheckpoint, restoration: Restoration) -> None:
    """Call `warn_of_world_size` for just the values that a restore used."""
    if stored.rank_view is not None:
        unused = [found.path for found in restoration.ledger.claims.unclaimed(restoration.graph)]
        warn_of_world_size(
            stored, lambda path: not any(paths.is_under(path, top) for top in unused)
        )


def _restoration(fetch: CheckpointFetch, rules: Rules) -> Restoration:
    restoration = Restoration(fetch.stored.path, fetch.stored.graph, fetch, rules)
    restoration.earlier.update(pending.active())
    return restoration


def _match_objects(root: object, matcher: Matcher) -> object:
    state = matcher.state
    result = matcher.visit(root, state.locate("", ROOT), "")
    state.finish()
    if state.rules.kept:
        keep_live.finish(state)
    return result


def _validate(root: object, source: str, matcher: Matcher) -> None:
    validation.check(matcher.state, source, root)
    validation.warn_of_abstract_arrays(matcher.state)


def _run(
    restoration: Restoration, match: Callable[[Matcher], object], verify_pending: bool = False
) -> tuple[object, list[MatchedContainer]]:
    """Match, verify and apply. Return the new root and the live containers that were matched."""
    try:
        with restoration.matching(Pass()) as matcher:
            state = matcher.state
            with walking():
                result = match(matcher)
            find_unclaimed = partial(state.claims.unclaimed_arrays, state.graph)
            # Pending values must stay readable if the checkpoint is pruned.
            _stored(restoration).hold_tables(find_unclaimed)
            unclaimed = find_unclaimed() if verify_pending else []
            checked = verify(state.plan, state.graph.arrays, state.fetch, unclaimed)
            restoration.apply(state, checked)
            if state.skipped_unsaved:
                log.info(
                    f"{restoration.source} has no {listed(state.skipped_unsaved)}, which stay as "
                    "they are"
                )
            if state.views.replaced:
                log.info(
                    f"Replaced the views {listed(state.views.replaced)} by new arrays, since "
                    "filling them would have changed the arrays that they are a part of"
                )
            with walking():
                result = make_checked(result)
        registry.issue_deferred_warnings()
    except stages.StagesMovedError:
        raise  # The files stay open for the second match.
    except BaseException as error:
        restoration.close()
        if isinstance(error, CorruptError) and _is_about_another(error, restoration):
            raise MismatchError(
                f"Code that ran while {restoration.source} was being restored failed: {error}"
            ) from error
        raise
    return result, state.containers


def _stored(restoration: Restoration) -> OpenCheckpoint:
    assert isinstance(restoration.fetch, CheckpointFetch)
    return restoration.fetch.stored


def _is_about_another(error: CorruptError, restoration: Restoration) -> bool:
    """Whether the error is about a damaged file that user code read, not about this checkpoint."""
    stored = _stored(restoration)
    is_read_here = any(source.path == error.file for source in stored.sources)
    return not (error.file is None or is_read_here or error.file.startswith(stored.path))
