"""A disk that fails on request, and that knows what a power cut could do to it.

It sits between the local store and the operating system, so the code under test is the real
one. Files are really written. Beside them it keeps what has been synced, under the weakest
rules that a file system may follow:

- A file's contents are durable once the file is synced. Until then it may be torn or empty,
  and a file that was never synced may vanish.
- A change to a folder is durable once the folder is synced. Until then, each change may or may
  not have happened, whatever became of those before it.
"""

import contextlib
import errno
import itertools
import os
import shutil
import sys
import threading
from pathlib import Path

from keepstep.storage import local, local_files, syscalls

_GONE = object()
_HELPERS = ("sync", "sync_folder", "finish", "write_whole", "write_out")


class Killed(BaseException):
    """The process has died. Nothing that it tries from here on reaches the disk."""


class _File:
    def __init__(self):
        self.data, self.synced = b"", None

    def fates(self):
        if self.synced == self.data:
            return [self.data]
        return [self.data, self.data[: len(self.data) // 2], *[_GONE] * (self.synced is None)]


class _Folder:
    def __init__(self):
        self.entries, self.synced, self.changes = {}, {}, []

    def change(self, **entries):
        self.changes.append(entries)
        self.entries = _changed(self.entries, entries)


def _changed(entries, change):
    return {name: node for name, node in (entries | change).items() if node is not None}


def _outcome(node, choose):
    if isinstance(node, _File):
        return choose(node.fates())
    entries = node.synced
    for change in node.changes:
        entries = _changed(entries, change) if choose([True, False]) else entries
    found = ((name, _outcome(child, choose)) for name, child in sorted(entries.items()))
    return tuple(pair for pair in found if pair[1] is not _GONE)


def materialise(tree, root):
    """Make a real folder hold exactly a tree of (name, bytes or tree) pairs."""
    shutil.rmtree(root, ignore_errors=True)
    os.mkdir(root)
    for name, child in tree:
        if isinstance(child, bytes):
            Path(root, name).write_bytes(child)
        else:
            materialise(child, Path(root, name))


def _is_log_file(path):
    """Such a file is never synced, so each would double the outcomes. A power cut here drops it."""
    return str(path).endswith(".jsonl")


class Disk:
    """Stands in for `os`, for paths under `root`.

    Attributes:
        before_each: Called before every operation that changes anything. It may raise.
        sync_sites: Each line of keepstep that has asked for a sync.
        ignored_site: A line whose syncs do nothing, as if it had been deleted.
    """

    def __init__(self, root, ignored_site=None):
        self.root, self.ignored_site, self.sync_sites = Path(root), ignored_site, set()
        self.before_each = lambda: None
        self._lock, self._open = threading.RLock(), {}
        self._mount(())

    def __getattr__(self, name):
        return getattr(os, name)

    @contextlib.contextmanager
    def installed(self):
        modules = local, local_files, syscalls
        try:
            for module in modules:
                module.os = self
            yield self
        finally:
            for module in modules:
                module.os = os

    def arm(self, after, *, kill):
        """Let some operations through. Then fail one with a full disk, or else all for good."""
        count, self.tripped = itertools.count(), False

        def before_each():
            number = next(count)
            self.tripped = number >= after
            if kill and number >= after:
                raise Killed
            if number == after:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        self.before_each = before_each

    def disarm(self):
        self.before_each = lambda: None

    def cut_power(self, choose):
        """Leave the real folder in one state that a power cut could, as `choose` decides."""
        self._mount(_outcome(self._top, choose))

    def outcomes(self):
        """Every state that a power cut could leave now. The first is what a mere kill leaves."""
        scripts = [()]
        while scripts:
            script, taken = scripts.pop(), []

            def choose(options, script=script, taken=taken):
                if len(taken) >= len(script):
                    scripts.extend((*taken, other) for other in range(1, len(options)))
                taken.append(script[len(taken)] if len(taken) < len(script) else 0)
                return options[taken[-1]]

            yield _outcome(self._top, choose)

    def _mount(self, tree):
        def model(child):
            node = _File() if isinstance(child, bytes) else _Folder()
            if isinstance(child, bytes):
                node.data = node.synced = child
            else:
                node.entries = node.synced = {name: model(below) for name, below in child}
            return node

        materialise(tree, self.root)
        self._top = model(tree)

    def _node(self, path):
        node = self._top
        for name in Path(path).relative_to(self.root).parts:
            node = node.entries[name]
        return node

    def _enter(self, path, node):
        self._node(Path(path).parent).change(**{Path(path).name: node})

    @contextlib.contextmanager
    def _operation(self):
        with self._lock:
            self.before_each()
            yield

    def open(self, path, flags, mode=0o777):
        if _is_log_file(path):
            return os.open(path, flags, mode)
        with self._operation() if flags & os.O_CREAT else self._lock:
            fd = os.open(path, flags, mode)
            if flags & os.O_CREAT:
                self._enter(path, _File())
            self._open[fd] = self._node(path) if Path(path).is_relative_to(self.root) else None
            return fd

    def pwrite(self, fd, data, offset):
        with self._operation():
            count, file = os.pwrite(fd, data, offset), self._open[fd]
            padded = file.data.ljust(offset, b"\0")
            file.data = padded[:offset] + bytes(data[:count]) + padded[offset + count :]
            return count

    def fsync(self, fd):
        frame = sys._getframe(1)
        while frame.f_code.co_name in _HELPERS:
            frame = frame.f_back
        site = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} in {frame.f_code.co_name}"
        with self._operation():
            self.sync_sites.add(site)
            node = None if site == self.ignored_site else self._open[fd]
            if isinstance(node, _File):
                node.synced = node.data
            elif node is not None:
                node.synced, node.changes = node.entries, []

    def mkdir(self, path):
        with self._operation():
            os.mkdir(path)
            self._enter(path, _Folder())

    def link(self, source, path):
        with self._operation():
            os.link(source, path)
            self._enter(path, self._node(source))

    def replace(self, source, path):
        with self._operation():
            os.replace(source, path)
            moved = {Path(source).name: None, Path(path).name: self._node(source)}
            self._node(Path(path).parent).change(**moved)

    def unlink(self, path):
        if _is_log_file(path):
            os.unlink(path)
            return
        with self._operation():
            os.unlink(path)
            self._enter(path, None)

    def rmdir(self, path):
        with self._operation():
            os.rmdir(path)
            self._enter(path, None)
