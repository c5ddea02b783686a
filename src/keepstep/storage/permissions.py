"""Reads the permissions of local files, and applies them to the files that replace them."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from functools import reduce

from keepstep.storage.store import Permissions

_ACL = "system.posix_acl_access"


def common_to(paths: Iterable[str]) -> Permissions | None:
    """Return the permissions that all the given files allow, or `None` if none of them exists."""
    if sys.platform == "win32":  # File modes on Windows say nothing about who has access.
        return None
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(path)
            mode = stat.S_IMODE(status.st_mode)
            found.append(Permissions(mode, status.st_uid, status.st_gid, _acl_of(path)))
    return reduce(_intersection, found) if found else None


def mode_in_any_group(permissions: Permissions) -> int:
    """Return a mode that grants no more than `permissions`, whichever group the file is in.

    It is for a file that does not have the intended group or ACL. For example, `0o640` gives
    `0o600`.
    """
    mode = permissions.mode
    shared = 0 if permissions.acl else mode >> 3 & mode & 0o7
    return mode & 0o700 | shared << 3 | shared


def apply(file: int | str, permissions: Permissions) -> None:
    """Set a new file's permissions. If the file system refuses, narrower permissions are used."""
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
    # Change the owner last, since only the owner may change a file's mode.
    with contextlib.suppress(OSError):
        if os.stat(file).st_uid != permissions.owner:
            os.chown(file, permissions.owner, -1)


@contextlib.contextmanager
def writable(folder: str) -> Iterator[None]:
    """Make a read-only folder writable within a block, if the current user owns it."""
    with contextlib.ExitStack() as stack:
        if not os.access(folder, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            # If this fails, the write that follows raises a clearer error.
            with contextlib.suppress(OSError):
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
    """Set or remove a file's ACL.

    Once a file has an ACL, the group bits of its mode act as a mask for the ACL's entries.
    """
    if sys.platform == "linux":
        if acl:
            os.setxattr(file, _ACL, acl)
        elif _acl_of(file):  # The file has inherited the folder's default ACL.
            os.removexattr(file, _ACL)
