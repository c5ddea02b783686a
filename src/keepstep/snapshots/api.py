"""The public functions for snapshots. The tracing code is imported only when it is first used."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from keepstep.options import CheckpointOptions
from keepstep.runtime.errors import KeepstepError, UnsupportedError, listed, printable
from keepstep.snapshots import backends
from keepstep.storage.locate import Location, locate

if TYPE_CHECKING:
    from keepstep.snapshots.description import Program

Inputs = tuple[object, ...]


def save_snapshot(
    path: Location,
    module: object,
    example_inputs: Inputs | None = None,
    *,
    methods: Mapping[str, Inputs] | None = None,
    options: CheckpointOptions | None = None,
) -> str:
    """Save a network so that it loads without its source, and return the absolute path.

    The network is traced, and the trace's outputs and gradients are compared with the network's.
    The network and all RNG states are left unchanged.

    Args:
        path: A folder that does not exist yet, or a snapshot to replace.
        module: A module of PyTorch, TensorFlow, Keras, Flax or Equinox; a function that wraps
            modules of the first three; or, for JAX, a pair `(function, params)`.
        example_inputs: The network's arguments, with a batch axis. After `create_variables` they
            can be left out. So can a last argument that `initial_state` returns.
        methods: More methods to save, each with its example inputs. `initial_state` is found
            automatically.
        options: Rarely needed settings.

    Raises:
        UnsupportedError: The snapshot would not behave as the network does. Nothing was written.

    Examples:
        >>> path = keepstep.save_snapshot("policy", torch.nn.Linear(4, 2), (torch.ones(3, 4),))
        >>> keepstep.load_snapshot(path)(torch.ones(5, 4)).shape
        torch.Size([5, 2])
    """
    return _Publisher(None, example_inputs, methods, options).publish(path, module)


def load_snapshot(path: Location, *, options: CheckpointOptions | None = None) -> Any:
    """Load a network that `save_snapshot` or a `Snapshotter` saved.

    A PyTorch snapshot runs only allow-listed operators. One of JAX or TensorFlow is a program,
    so load those only from a source that you trust.

    Args:
        path: The snapshot.
        options: Rarely needed settings, such as `storage`.

    Raises:
        NotFoundError: There is no snapshot at the path.
        CorruptError: It is damaged.

    Returns:
        A callable with the saved methods, `variables`, `trainable_variables` and `signatures`:
        an `nn.Module`, a `tf.Module` or a JAX pytree.

    Examples:
        >>> path = keepstep.save_snapshot("policy", torch.nn.Linear(4, 2), (torch.ones(3, 4),))
        >>> [tuple(weight.shape) for weight in keepstep.load_snapshot(path).trainable_variables]
        [(2, 4), (2,)]
    """
    from keepstep.snapshots import storing

    path = locate(path, options)[1]  # The errors below must not show a URL's token.
    framework = storing.framework_of(path, options)
    load = backends.loader_for(framework)
    program, values = storing.read(path, framework, options)
    try:
        return load(program, values)
    except UnsupportedError as error:
        raise UnsupportedError(f"Cannot load the snapshot at {path}. {error}") from error
    except KeepstepError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise storing.malformed(path, error) from error


def create_variables(module: object, specs: object) -> Any:
    """Build a lazy network by calling it on zeros, and record its inputs for snapshots.

    The recorded inputs are also used for a sequence or a wrapper that starts with this network.

    Args:
        module: The network. If it has an `initial_state`, that supplies its last argument.
        specs: A list with an item for each argument: anything that has a shape, without the
            batch axis, and a dtype, alone or nested.

    Returns:
        The output, with the shape and dtype for each array and `None` for each distribution.

    Examples:
        >>> network = torch.nn.LazyLinear(2)
        >>> output = keepstep.create_variables(network, [np.zeros(4, "float32")])
        >>> tuple(output.shape), network.weight.shape
        ((2,), torch.Size([2, 4]))
    """
    from keepstep.snapshots import specs as recording

    return recording.build(backends.network_for(module), specs)


class _Publisher:
    """Saves one network repeatedly, and traces it again only if its structure has changed."""

    def __init__(
        self,
        name: str | None,
        inputs: Inputs | None,
        methods: Mapping[str, Inputs] | None,
        options: CheckpointOptions | None,
    ) -> None:
        self._name, self._inputs, self._methods, self._options = name, inputs, methods, options
        self._traced: tuple[list[object], Program] | None = None

    def publish(self, path: Location, module: object) -> str:
        from keepstep.snapshots import exporter, storing

        locate(path, self._options)  # Report an invalid path before the slow trace.
        network = backends.network_for(module)
        if self._traced is None or self._traced[0] != network.layout(self._traced[1]):
            label = getattr(network.root, "__name__", type(network.root).__name__)
            label = label if self._name is None else repr(self._name)
            program = exporter.export(network, self._inputs, self._methods, label)
            self._traced = network.layout(program), program
        program = self._traced[1]
        saved = storing.write(path, program, network.values(program), self._options)
        storing.write_extra_files(saved, network.beside(program), self._options)
        return saved


class Snapshotter:
    """Keeps snapshots of some networks up to date, for other processes to load.

    Each network is traced at the first save. Later saves reuse the trace with the current weights,
    unless the network has been replaced or its weights have changed shape.

    Args:
        objects_to_save: The networks by name, as `save_snapshot` takes them. It is read at each
            save, so put an immutable network's new version into it.
        directory: Each network goes to `<directory>/<name>`.
        example_inputs: A tuple for all networks, or a dict of those by name.
        time_delta_minutes: How long to wait between saves.
        snapshot_ttl_seconds: Acme's hint to storage that expires files. As in Acme, nothing is
            deleted for its age: each snapshot stays until the next save replaces it.
        methods: By name, the `methods` of `save_snapshot`.
        options: Rarely needed settings.

    Examples:
        >>> networks, inputs = {"policy": torch.nn.Linear(4, 2)}, (torch.ones(3, 4),)
        >>> snapshotter = keepstep.Snapshotter(networks, directory="actors", example_inputs=inputs)
        >>> snapshotter.save(), snapshotter.save()
        (True, False)
    """

    def __init__(
        self,
        objects_to_save: Mapping[str, object],
        *,
        directory: Location,
        example_inputs: Inputs | Mapping[str, Inputs] | None = None,
        time_delta_minutes: float = 30,
        snapshot_ttl_seconds: float | None = None,
        methods: Mapping[str, Mapping[str, Inputs]] | None = None,
        options: CheckpointOptions | None = None,
    ) -> None:
        if not isinstance(objects_to_save, Mapping):
            raise TypeError("objects_to_save must be a dict of networks by name.")
        if not (isinstance(time_delta_minutes, int | float) and time_delta_minutes >= 0):
            raise ValueError(f"time_delta_minutes must be at least 0, not {time_delta_minutes!r}.")
        ttl = snapshot_ttl_seconds
        if not (ttl is None or (isinstance(ttl, int | float) and ttl >= 0)):
            raise ValueError(f"snapshot_ttl_seconds must be None or at least 0, not {ttl!r}.")
        self._objects, self._inputs, self._methods = objects_to_save, example_inputs, methods or {}
        by_name = example_inputs if isinstance(example_inputs, Mapping) else {}
        if unknown := [name for name in (*by_name, *self._methods) if name not in objects_to_save]:
            raise ValueError(
                f"example_inputs and methods go by the networks' names, {list(objects_to_save)}, "
                f"and {unknown[0]!r} is none of them."
            )
        self._store, self._directory = locate(directory, options, is_written=True)
        self._options, self._seconds, self._last = options, 60 * time_delta_minutes, -math.inf
        self._publishers: dict[str, _Publisher] = {}
        for name in objects_to_save:
            self._publisher(name)

    def __repr__(self) -> str:
        names, minutes = listed(list(self._objects)), self._seconds / 60
        return f"<Snapshotter of {names} in {printable(self._directory)}, every {minutes:g} min>"

    @property
    def directory(self) -> str:
        """The absolute path of the folder that holds the snapshots."""
        return self._directory

    def save(self, force: bool = False) -> bool:
        """Save all networks if a save is due, and return whether they were saved.

        A save is due on the first call, once `time_delta_minutes` have passed, or with `force`.
        """
        if not force and time.monotonic() - self._last < self._seconds:
            return False
        for name, module in self._objects.items():
            self._publisher(name).publish(self._store.join(self._directory, name), module)
        self._last = time.monotonic()
        return True

    def _publisher(self, name: str) -> _Publisher:
        if name not in self._publishers:
            plain = isinstance(name, str) and name.isprintable() and not set(name) & set("/\\:")
            if not plain or name in ("", ".", ".."):
                raise ValueError(
                    f"{name!r} cannot be a network's name, as it has to name a folder."
                )
            inputs = self._inputs.get(name) if isinstance(self._inputs, Mapping) else self._inputs
            self._publishers[name] = _Publisher(
                name, inputs, self._methods.get(name), self._options
            )
        return self._publishers[name]
