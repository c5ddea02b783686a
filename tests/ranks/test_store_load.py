"""How many requests one waiting rank of a large job makes. A simulated clock keeps counts exact."""

import contextlib
import threading

import pytest
import torch.distributed as dist

from keepstep.adapters.jax import distributed as with_jax
from keepstep.adapters.torch import distributed as with_torch
from keepstep.ranks import channel, peers, rendezvous
from keepstep.ranks.world import World
from tests.support import codes, processes
from tests.support.ranks import free_port

SIZE = 1024


class Clock:
    """Stands in for the module `time`. Sleeping moves it, and cuts the connection at `end`."""

    def __init__(self, end):
        self.now, self.end, self.pauses, self.has_ended = 0.0, end, [], threading.Event()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.pauses.append(seconds)
        if self.now > self.end:
            self.has_ended.set()
            raise ConnectionError


class Counted:
    """Counts the calls of a client's methods."""

    def __init__(self, client):
        self._client, self.calls = client, 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self._client, name)


class JaxClient(dict):
    """Behaves as JAX's client, which the last test here uses for real."""

    def key_value_set_bytes(self, key, value, allow_overwrite):
        self[key] = value

    def key_value_try_get_bytes(self, key):
        if key not in self:
            raise RuntimeError("NOT_FOUND")
        return self[key]

    def key_value_dir_get_bytes(self, key):
        return [item for item in self.items() if item[0].startswith(f"{key}/")]


def counted_store(framework):
    if framework == "jax":
        return with_jax._KeyValueStore(client := Counted(JaxClient())), client
    store = with_torch._KeyValueStore(dist.HashStore())
    store._store = Counted(store._store)
    return store, store._store


def use_clock(monkeypatch, seconds):
    clock = Clock(seconds)
    for module in (channel, peers, rendezvous):
        monkeypatch.setattr(module, "time", clock)
    codes.ignore("waiting-for-rank")
    return clock


def calls_in_a_round(framework, rank, size=SIZE):
    """The calls that a rank makes in a round to which no other rank comes."""
    store, client = counted_store(framework)
    with contextlib.suppress(ConnectionError):
        waiting = rendezvous.Rendezvous(World(rank, size, store), 300).__enter__()
        client.calls = 0
        waiting.agree()
    waiting._over.set()
    return client.calls


def calls_of_an_idle_server(framework, clock):
    store, client = counted_store(framework)
    world = World(5, SIZE, store)
    server = peers.Peers(world, 300, peers.new_occasion(world, 300))
    client.calls = 0
    with server.serving(print):
        clock.has_ended.wait()
    return client.calls


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(("rank", "most"), [(0, 600), (1, 350)])
def test_a_minute_in_a_round_takes_few_requests(monkeypatch, framework, rank, most):
    use_clock(monkeypatch, 60)
    assert 60 < calls_in_a_round(framework, rank) < most


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_an_idle_minute_of_serving_peers_takes_few_requests(monkeypatch, framework):
    assert 60 < calls_of_an_idle_server(framework, use_clock(monkeypatch, 60)) < 120


@pytest.mark.parametrize("rank", [0, 1])
def test_a_small_job_still_polls_often(monkeypatch, rank):
    clock = use_clock(monkeypatch, 5)
    calls_in_a_round("torch", rank, size=8)
    assert clock.pauses[0] <= 2e-4
    assert max(clock.pauses) == 0.02


def test_a_few_unset_keys_among_many_are_found_by_bisection():
    shared = dist.HashStore()
    values = {f"key/{n}": b"%d" % n for n in range(SIZE) if n not in (3, 700)}
    with_torch._KeyValueStore(shared).put(values)
    reader = with_torch._KeyValueStore(shared)
    reader._store = Counted(reader._store)
    keys = [f"key/{n}" for n in range(SIZE)]
    assert reader.get(keys) == [values.get(key, b"") for key in keys]
    assert reader._store.calls <= 40


def test_many_ranks_that_ask_one_peer_at_once_are_all_answered():
    shared, size, answers = dist.HashStore(), 12, {}
    worlds = [World(rank, size, with_torch._KeyValueStore(shared)) for rank in range(size)]
    occasion = peers.new_occasion(worlds[0], 20)

    def ask(world):
        asker = peers.Peers(world, 20, occasion)
        answers[world.rank] = [asker.ask(3, [world.rank, n]) for n in range(10)]

    with peers.Peers(worlds[3], 20, occasion).serving(sum):
        threads = [threading.Thread(target=ask, args=(world,)) for world in worlds]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert answers == {rank: list(range(rank, rank + 10)) for rank in range(size)}


@pytest.mark.slow
def test_jax_reads_the_keys_of_all_ranks_in_one_request():
    script = """
    import sys
    import jax
    from keepstep.adapters.jax import distributed, private

    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    client, used = private.coordinator()[0], []

    class Spy:
        def __getattr__(self, name):
            used.append(name)
            return getattr(client, name)

    store, keys = distributed._KeyValueStore(Spy()), [f"main/ask/{n}" for n in range(100)]
    assert store.get(keys) == [b""] * 100
    values = {key: bytes([n, 255]) * n for n, key in enumerate(keys) if n % 7}
    store.put(values | {keys[1]: b"", "main/asked/2": b"other"})
    used.clear()
    assert store.get(keys) == [b"" if key == keys[1] else values.get(key, b"") for key in keys]
    assert used == ["key_value_dir_get_bytes"]
    store.put(dict.fromkeys(keys[:20], bytes(2 << 20)))
    assert store.get(keys[:20]) == [bytes(2 << 20)] * 20
    print(used[-1])
    """
    assert processes.run_python(script, free_port(), preload=processes.JAX).stdout
