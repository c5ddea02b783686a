"""`RestoreStatus`: what a restore has done so far, and assertions about that."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Self

from keepstep.adapters.execution_modes import use_session
from keepstep.checkpoint.functional import list_objects
from keepstep.graph import registry
from keepstep.match.unrestored import unrestored_paths
from keepstep.pending import Restoration
from keepstep.runtime.errors import listed, printable


class RestoreStatus:
    """The outcome of a restore.

    The status stays current: each query first restores pending values into objects that have
    appeared since. The `assert_*` methods raise `AssertionError`, or else return the status.

    Examples:
        >>> path = keepstep.save("runs/old", {"body": np.ones(2), "head": np.ones(3)})
        >>> ckpt = keepstep.Checkpoint(body=np.zeros(2))
        >>> status = ckpt.restore(path).assert_existing_objects_matched()
        >>> status.restored, status.missing, status.pending
        (['body'], [], ['head'])
        >>> ckpt.head = np.zeros(3)
        >>> status.assert_consumed().pending
        []
    """

    def __init__(self, root: object, restoration: Restoration | None) -> None:
        self._root, self._restoration = root, restoration

    @property
    def restored(self) -> list[str]:
        """The paths of the live values that have been restored."""
        return current.restored() if (current := self._current()) else []

    @property
    def missing(self) -> list[str]:
        """The paths of the live values that have not received a saved value."""
        current = self._current()
        return current.missing(self._root) if current else unrestored_paths(self._root)

    @property
    def pending(self) -> list[str]:
        """The saved paths that no live object has claimed yet."""
        return current.pending() if (current := self._current()) else []

    def assert_consumed(self) -> Self:
        """Check that every live value was restored, and that every saved one was used."""
        self.assert_existing_objects_matched()
        if pending := self.pending:
            raise AssertionError(
                f"No live object has claimed these saved values: {listed(pending)}."
            )
        return self

    def assert_existing_objects_matched(self) -> Self:
        """Check that every live value was restored. Saved ones may be left over."""
        self._assert_given_a_path()
        if missing := self.missing:
            raise AssertionError(f"These live values were not restored: {listed(missing)}.")
        return self

    def assert_nontrivial_match(self) -> Self:
        """Check that at least one value was restored."""
        self._assert_given_a_path()
        if not self.restored:
            raise AssertionError(
                f"Nothing was restored. The checkpoint has {listed(self.pending)}."
            )
        return self

    def expect_partial(self) -> Self:
        """Declare that pending values are not needed: they cause no warning and are not saved.

        The checkpoint's files are no longer held open, so pruning frees their space. An object that
        appears later still gets its values. The exception is when the values are larger than 64 MiB
        and the checkpoint has been deleted by then, which causes a warning.

        Examples:
            >>> path = keepstep.save("runs/old", {"body": np.ones(2), "head": np.ones(3)})
            >>> ckpt = keepstep.Checkpoint(body=np.zeros(2))
            >>> status = ckpt.restore(path).expect_partial()
            >>> list(keepstep.load(ckpt.write("runs/new")))
            ['body']
        """
        if self._restoration is not None:
            self._restoration.expect_partial()
        return self

    def close(self) -> None:
        """End the restore. Values that are still pending are dropped, without a warning.

        No file stays open and no hook remains in any framework. The status can still be read.

        Examples:
            >>> path = keepstep.save("runs/old", {"body": np.ones(2), "head": np.ones(3)})
            >>> ckpt = keepstep.Checkpoint(body=np.zeros(2))
            >>> ckpt.restore(path).close()
            >>> ckpt.head = np.zeros(3)
            >>> ckpt.head
            array([0., 0., 0.])
        """
        if self._restoration is not None:
            self._restoration.expects_partial = True
            with closing(self._restoration):
                self._current()

    def run_restore_ops(self, session: object = None) -> Self:
        """Restore pending values now, into objects whose creation no framework hook has detected.

        In TensorFlow's graph mode, this puts the values into `session`, or into the default
        session.
        """
        return self._run_ops(session, list)

    def initialize_or_restore(self, session: object = None) -> Self:
        """Like `run_restore_ops`. Objects that were not restored keep their initial values.

        In TensorFlow's graph mode, the initializers of those variables are run.
        """
        return self._run_ops(session, lambda: list_objects(self._root).values())

    def __repr__(self) -> str:
        if self._restoration is None:
            return "<RestoreStatus: no checkpoint was given, so nothing was restored>"
        parts = [f"{len(self.restored):,} restored"]
        for name, paths in (("missing", self.missing), ("pending", self.pending)):
            parts.append(f"{len(paths):,} {name}" + (f" ({listed(paths, 3)})" if paths else ""))
        return f"<RestoreStatus of {printable(self._restoration.source)}: {', '.join(parts)}>"

    def _run_ops(self, session: object, to_initialise: Callable[[], Iterable[object]]) -> Self:
        """Restore pending values, and run the restore ops of graph-mode frameworks in `session`.

        `to_initialise` returns the objects whose initializers run if they were not restored.
        """
        with use_session(session):
            self._current()
            registry.load_imported_frameworks()
            for capabilities in list(registry.capabilities.values()):
                if capabilities.run_ops is not None:
                    capabilities.run_ops(to_initialise)
        return self

    def _current(self) -> Restoration | None:
        """Restore pending values into any new objects, and return the `Restoration`, if any."""
        if self._restoration is not None:
            self._restoration.confirm_provisional()
            self._restoration.scan()
        return self._restoration

    def _assert_given_a_path(self) -> None:
        if self._restoration is None:
            raise AssertionError("No checkpoint was given, so nothing was restored.")


def set_quiet(status: RestoreStatus, is_quiet: bool) -> None:
    """Turn the warning about a restore's pending values off or on. The values stay pending."""
    if status._restoration is not None:
        status._restoration.is_quiet = is_quiet
