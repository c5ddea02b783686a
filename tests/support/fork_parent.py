"""A process that imports some modules once, and then forks a job for each request.

`processes.py` runs this file with an address and the modules' names as arguments, and with a socket
as its standard input. Requests come over that socket, or from `fork_client.py` to the address. It
ends when that socket is closed. Each job imports keepstep by itself, unless it is one of the names.

A request is four descriptors: a connection for that job, and the job's three standard streams.
Over the connection come the job's arguments, environment and folder. Back go its process id and,
later, its exit status.
"""

import atexit
import builtins
import contextlib
import gc
import importlib
import importlib.util
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import types
from multiprocessing.connection import Connection


def preload(names):
    """Import the modules, and return the variables that they have set in the environment."""
    # pyarrow, which TensorFlow and the trainers import, would otherwise start a thread.
    os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"
    before = dict(os.environ)
    for name in names:
        importlib.import_module(name)
    assert "keepstep" in names or "keepstep" not in sys.modules
    assert threading.active_count() == 1, threading.enumerate()
    gc.freeze()  # A job's collections and its exit then need not visit the frameworks' objects.
    return {name: value for name, value in os.environ.items() if before.get(name) != value}


def serve(clients):
    """Fork a watcher for each request. This function returns only in a job."""
    requests = socket.socket(fileno=os.dup(0))
    on_child = signal.signal(signal.SIGCHLD, reap)
    while descriptors := socket.recv_fds(select.select([requests, clients], [], [])[0][0], 1, 4)[1]:
        sys.stdout.flush()
        if os.fork() == 0:
            requests.close()
            clients.close()
            signal.signal(signal.SIGCHLD, on_child)
            connection, streams = Connection(descriptors[0]), descriptors[1:]
            request = connection.recv()
            if pid := os.fork():
                watch(pid, connection, streams, request["process_group"] == 0)
            return connection, streams, request
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def watch(pid, connection, streams, leads_group):
    """Report the job's exit status. End, and kill the job, when the test closes the connection."""

    def report():
        # The job stays a zombie, so that no other process gets its id while the test may use it.
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(ConnectionError):
            connection.send(end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)

    try:
        for descriptor in (0, *streams):
            os.close(descriptor)
        threading.Thread(target=report).start()
        connection.poll(None)
        os.kill(pid, signal.SIGKILL)
        if leads_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    finally:
        os._exit(0)


def become_job(connection, streams, request, set_by_imports):
    """Replace what this process has inherited by what a new process would have."""
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if request["process_group"] is not None:
        os.setpgid(0, request["process_group"])
    with connection:
        connection.send(os.getpid())
    os.environ.clear()
    os.environ.update(request["env"] | set_by_imports)
    os.chdir(request["cwd"])
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()
    # Python reseeds `random` at each fork by itself.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def run_as_main(first, *others):
    """Do what Python does with the arguments `-c CODE ...`, `-m MODULE ...` or `FILE ...`."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    if first == "-c":
        sys.path.insert(0, "")
        sys.argv[:] = first, *others[1:]
        code = compile(others[0], "<string>", "exec")
    elif first == "-m":
        sys.path.insert(0, os.getcwd())
        spec = importlib.util.find_spec(others[0])
        if spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{spec.name}.__main__")
        main.__spec__, main.__file__, main.__package__ = spec, spec.origin, spec.parent
        sys.argv[:] = spec.origin, *others[1:]
        code = spec.loader.get_code(spec.name)
    else:
        main.__file__ = os.path.abspath(first)
        sys.path.insert(0, os.path.dirname(main.__file__))
        sys.argv[:] = first, *others
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
    exec(code, vars(main))


def skip_teardown():
    """End a client's job that has succeeded, since freeing its modules can take a second."""
    if exits_quickly:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


if __name__ == "__main__":
    this_module = sys.modules["__main__"]  # The job's own `__main__` takes its place.
    exits_quickly = False
    atexit.register(skip_teardown)  # The first handler to be registered is the last to run.
    clients = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    clients.bind(sys.argv[1])
    set_by_imports = preload(sys.argv[2:])
    connection, streams, request = serve(clients)
    become_job(connection, streams, request, set_by_imports)
    # The job ends by leaving this file, so Python runs its exit handlers and sets its status.
    run_as_main(*request["arguments"])
    exits_quickly = request.get("exits_quickly", False)
