"""Who may use a local file, and how the file that replaces it gets the same permissions."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from functools import reduce

from keepstep.storage.store import Permissions

_ACL = "system.posix_acl_access"


def common_to(paths: Iterable[str]) -> Permissions | None:
    """Permissions that allow no more than any of some files do, or `None` if none exists."""
    if sys.platform == "win32":  # Its modes say nothing of who has access.
        return None
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(path)
            mode = stat.S_IMODE(status.st_mode)
            found.append(Permissions(mode, status.st_uid, status.st_gid, _acl_of(path)))
    return reduce(_intersection, found) if found else None


def mode_in_any_group(permissions: Permissions) -> int:
    """The most that a file can allow while it lacks the group and the ACL of some permissions."""
    mode = permissions.mode
    shared = 0 if permissions.acl else mode >> 3 & mode & 0o7
    return mode & 0o700 | shared << 3 | shared


def apply(file: int | str, permissions: Permissions) -> None:
    """Give a new file some permissions, or narrower ones where the file system refuses those."""
    if sys.platform == "win32":
        return
    mode = mode_in_any_group(permissions)
    with contextlib.suppress(OSError):
        if os.stat(file).st_gid != permissions.group:
            os.chown(file, -1, permissions.group)
        if os.stat(file).st_gid == permissions.group:  # Some mounts ignore the call.
            _set_acl(file, permissions.acl)
            mode = permissions.mode
    with contextlib.suppress(OSError):
        os.chmod(file, mode)
    with contextlib.suppress(OSError):  # Last, since only its owner may change a file's mode.
        if os.stat(file).st_uid != permissions.owner:
            os.chown(file, permissions.owner, -1)


@contextlib.contextmanager
def writable(folder: str) -> Iterator[None]:
    """A block in which a read-only folder can be changed, if this user owns it."""
    with contextlib.ExitStack() as stack:
        if not os.access(folder, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            with contextlib.suppress(OSError):  # The write that follows gives the better error.
                mode = stat.S_IMODE(os.stat(folder).st_mode)
                os.chmod(folder, mode | stat.S_IWUSR)
                stack.callback(_restore_mode, folder, mode)
        yield


def _restore_mode(folder: str, mode: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.chmod(folder, mode)


def _intersection(one: Permissions, other: Permissions) -> Permissions:
    if (one.group, one.acl) == (other.group, other.acl):
        return one._replace(mode=one.mode & other.mode)
    return one._replace(mode=mode_in_any_group(one) & mode_in_any_group(other), acl=b"")


def _acl_of(file: int | str) -> bytes:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return os.getxattr(file, _ACL)
    return b""


def _set_acl(file: int | str, acl: bytes) -> None:
    """With an ACL, the group's bits of a mode are a limit for the ACL's entries."""
    if sys.platform == "linux":
        if acl:
            os.setxattr(file, _ACL, acl)
        elif _acl_of(file):  # It comes from the folder's default ACL.
            os.removexattr(file, _ACL)
