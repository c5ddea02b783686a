"""Two hosts on one machine: network namespaces that a veth pair joins, and nothing else reaches."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess

LINK = "keepstep0"
ADDRESSES = ("10.77.0.1", "10.77.0.2")
_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_NETWORK = 0x20000, 0x4000000, 0x40000000


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def are_allowed():
    """Whether this process may create namespaces."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("unshare")):
        return False
    command = ["unshare", "--net", "--mount", "--uts", "true"]
    return subprocess.run(command, capture_output=True).returncode == 0


@contextlib.contextmanager
def two_networks():
    """Yield the names of two new network namespaces, which have `ADDRESSES`."""
    names = [f"keepstep-{os.urandom(4).hex()}-{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        peer = "peer", "name", LINK, "netns", names[1]
        _ip("-n", names[0], "link", "add", LINK, "type", "veth", *peer)
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            _ip("-n", name, "link", "set", "lo", "up")
            set_link(name, "up")
        yield names


def set_link(network, state):
    """Set a namespace's end of the link `"up"` or `"down"`."""
    _ip("-n", network, "link", "set", LINK, state)


def enter(network, host_name, mounts):
    """Move this process, which must have one thread, to a host.

    `mounts` maps each path to the file or folder that the host sees there.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{network}") as file:
        if libc.setns(file.fileno(), _NEW_NETWORK) or libc.unshare(_NEW_MOUNTS | _NEW_HOST_NAME):
            raise OSError(ctypes.get_errno(), f"Cannot enter the namespace {network}")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    for path, source in mounts.items():
        subprocess.run(["mount", "--bind", source, path], check=True)
    socket.sethostname(host_name)
