"""A command that stands in for `python`: `python -S fork_client.py ADDRESS ARGUMENTS`.

It has the `fork_parent.py` at ADDRESS run the arguments with this process's environment, folder and
standard streams, and it ends as that job does. If this process is killed, the parent kills the job.
"""

import os
import signal
import socket
import sys
from multiprocessing.connection import Pipe

if __name__ == "__main__":
    address, *arguments = sys.argv[1:]
    connection, theirs = Pipe()
    with theirs, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
        requests.connect(address)
        socket.send_fds(requests, [b"."], [theirs.fileno(), 0, 1, 2])
    # With a group of its own, the job cannot kill the parent by killing its group.
    request = {"arguments": arguments, "cwd": os.getcwd(), "env": dict(os.environ)}
    connection.send(request | {"process_group": 0, "exits_quickly": True})
    pid, status = connection.recv(), connection.recv()
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)
