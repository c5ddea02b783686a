"""Tracing a live network into a program, and checking the program against the network."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from keepstep.data import seeding
from keepstep.graph import registry
from keepstep.runtime.errors import UnsupportedError
from keepstep.runtime.warnings import warn
from keepstep.snapshots import checking, introspection, specs
from keepstep.snapshots.checking import brief
from keepstep.snapshots.description import CALL, INITIAL_STATE, Program, UnfaithfulError
from keepstep.snapshots.examples import Dim, Example, SizeExample
from keepstep.snapshots.network import Network, TracedMethod, TraceRequest

Inputs = tuple[object, ...]

_RESERVED = ("forward", "variables", "trainable_variables", "signatures")
_MOST_ATTEMPTS = 4


def export(
    network: Network, inputs: Inputs | None, methods: Mapping[str, Inputs] | None, label: str
) -> Program:
    """Trace a network, and check the result. Neither the network nor any RNG state changes.

    `inputs` and `methods` are as in `save_snapshot`, and `label` names the network in messages.
    """
    try:
        # Tracers, and trials at sizes that the user never asked for, emit many irrelevant warnings.
        with _preserving_rng_state(network.root), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program, fixed_axes = _export(network, _examples(network, inputs, methods or {}))
    except UnfaithfulError as error:
        raise UnsupportedError(f"Cannot save a snapshot of {label}: {error}.") from error.__cause__
    for message in fixed_axes:
        warn("snapshot-fixed-size", f"In the snapshot of {label}, {message}.")
    for message in dict.fromkeys(network.fixed_state):
        warn("snapshot-fixed-state", f"In the snapshot of {label}, {message}.")
    return program


@contextlib.contextmanager
def _preserving_rng_state(root: object) -> Iterator[None]:
    undo = []
    for generator in seeding.global_rngs().values():
        if (state := generator.get_state()) is not None:
            undo.append(functools.partial(generator.set_state, state))
    for own in seeding.held_rngs(*(part for _, part in introspection.walk(root))):
        adapter: Any = registry.resolve(own, "")[0]
        undo.append(functools.partial(adapter.set_state, own, adapter.get_state(own)))
    try:
        yield
    finally:
        for step in undo:
            step()


def _checked(inputs: object, what: str) -> Inputs:
    """Return example inputs as a tuple, and wrap a single array. `what` names them in errors."""
    if hasattr(inputs, "shape"):
        return (inputs,)
    if type(inputs) is not tuple:
        raise TypeError(
            f"{what} must be a tuple with an item for each argument, not a "
            f"{type(inputs).__name__}. For one argument, write (x,)."
        )
    return inputs


def _examples(
    network: Network, inputs: Inputs | None, methods: Mapping[str, Inputs]
) -> dict[str, Example]:
    """Return the example arguments of each method to trace, by the method's name."""
    if not isinstance(methods, Mapping):
        raise TypeError("methods must be a dict from each method's name to its example inputs.")
    inputs = None if inputs is None else _checked(inputs, "example_inputs")
    wanted = {CALL: specs.example_inputs(network, inputs)}
    if (parameters := network.signature(INITIAL_STATE)) is not None:
        if introspection.takes(parameters, 1):
            wanted[INITIAL_STATE] = (2,)
        elif introspection.takes(parameters, 0):
            wanted[INITIAL_STATE] = ()
    for name, args in methods.items():
        if not str(name).isidentifier() or name.startswith("_") or name in _RESERVED:
            raise ValueError(f"A snapshot cannot have an extra method called {name!r}.")
        wanted[name] = _checked(args, f"The example inputs of {name}")
    examples: dict[str, Example] = {}
    for name, args in wanted.items():
        if (parameters := network.signature(name)) is None:
            raise UnfaithfulError(f"it has no method {name!r}")
        names = introspection.argument_names(parameters, len(args))
        if name == INITIAL_STATE and list(map(type, args)) == [int]:
            examples[name] = SizeExample(network.arrays, names[0])
        else:
            examples[name] = Example(network.arrays, names, args)
    return examples


def _free_dims(network: Network, name: str, example: Example) -> tuple[Dim, ...]:
    network.adapt(name, example)
    dims = example.free_dims(functools.partial(network.probe, name))
    if not dims:
        try:
            network.probe(name, example.arguments(example.leaves({})))
        except UnfaithfulError:
            raise
        except Exception as error:
            raise UnfaithfulError(
                f"{_in(name)}it fails on its example inputs ({brief(error)})"
            ) from error
        if name == CALL and any(len(like.shape) for like in example.likes):
            raise UnfaithfulError(
                "it runs only at the sizes of its example inputs. Give those a batch axis, and "
                "see that no batch size is fixed in its code"
            )
    return tuple(dims)


def _in(name: str) -> str:
    """Return the prefix that names a method in a message. The main call has none."""
    return "" if name == CALL else f"in {name}, "


class _Attempts:
    """The attempts to trace one method in one mode.

    After each failure more axes get a fixed size, until only the batch axis is dynamic.
    """

    def __init__(self, plan: TraceRequest) -> None:
        self.wanted = self.plan = plan
        self.trace: TracedMethod | None = None
        self.checked, self.reason = False, ""
        batch, others = plan.dims[:1], plan.dims[1:]
        fewer = (
            batch + kept
            for count in reversed(range(1, len(others)))
            for kept in itertools.combinations(others, count)
        )
        self._left = [*itertools.islice(fewer, _MOST_ATTEMPTS - 2), *([batch] if others else [])]

    def fix_more_axes(self, error: Exception) -> None:
        """After `error`, fix more axes for the next attempt. Raise if no attempt is left."""
        if not self._left:
            mine = isinstance(error, UnfaithfulError)
            reason = brief(error) if mine else f"it cannot be traced ({brief(error)})"
            cause = error.__cause__ if mine else error
            raise UnfaithfulError(f"{_in(self.plan.name)}{reason}") from cause
        self.plan, self.trace = dataclasses.replace(self.plan, dims=self._left.pop(0)), None
        self.reason = self.reason or brief(error)

    def fixed_axes(self) -> Iterator[str]:
        """Yield a message for each axis that is dynamic in the network but fixed in the trace."""
        for dim in self.wanted.dims:
            if dim not in self.plan.dims:
                leaf, axis = dim.axes[0]
                example = self.plan.example
                yield (
                    f"{_in(self.plan.name)}axis {axis} of {example.paths[leaf]} is fixed at "
                    f"{example.likes[leaf].shape[axis]}, as it cannot be left free: {self.reason}"
                )


def _export(network: Network, examples: dict[str, Example]) -> tuple[Program, list[str]]:
    """Return the checked program, and a message for each axis that had to be fixed."""
    dims = {name: _free_dims(network, name, example) for name, example in examples.items()}
    modes = network.modes()
    work = [
        _Attempts(TraceRequest(name, mode, example, dims[name]))
        for mode in modes
        for name, example in examples.items()
    ]
    program, lacking = _trace_and_check(network, work, required_mode=modes[0])
    program.description = dataclasses.replace(program.description, lacking=lacking)
    traced = (attempts for attempts in work if attempts.plan.mode not in lacking)
    return program, list(dict.fromkeys(text for one in traced for text in one.fixed_axes()))


def _trace_and_check(
    network: Network, work: list[_Attempts], required_mode: str
) -> tuple[Program, dict[str, str]]:
    """Trace and check all methods. Returns the program, and why any other mode was dropped."""
    lacking: dict[str, str] = {}
    program = None
    while waiting := [w for w in work if w.trace is None] or [w for w in work if not w.checked]:
        attempts = waiting[0]
        if attempts.trace is not None and program is None:
            program = _pack(network, work)
        try:
            if attempts.trace is None:
                attempts.trace, program = network.trace(attempts.plan), None
            else:
                assert program is not None
                if not any(_same(attempts.trace, w.trace) for w in work if w.checked):
                    checking.check(network, attempts.plan, program)
                attempts.checked = True
        except Exception as error:
            try:
                attempts.fix_more_axes(error)
            except UnfaithfulError as final:
                if attempts.plan.mode == required_mode:
                    raise
                lacking[attempts.plan.mode] = str(final)
                work, program = [w for w in work if w.plan.mode not in lacking], None
    return program or _pack(network, work), lacking


def _pack(network: Network, work: list[_Attempts]) -> Program:
    try:
        return network.pack([attempts.trace for attempts in work if attempts.trace])
    except UnfaithfulError:
        raise
    except Exception as error:
        raise UnfaithfulError(f"its trace cannot be stored ({brief(error)})") from error


def _same(first: TracedMethod, second: TracedMethod | None) -> bool:
    """Whether two traces are equal apart from their mode."""
    assert second is not None
    method = dataclasses.replace(first.method, mode=second.method.mode)
    return method == second.method and first.code == second.code
