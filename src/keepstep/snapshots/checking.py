"""Comparing a traced method with the live one, on inputs that the trace has not seen."""

from collections.abc import Callable, Iterator

import numpy as np

from keepstep.manifest.dtypes import Array
from keepstep.runtime.errors import MismatchError
from keepstep.snapshots.description import Program, UnfaithfulError
from keepstep.snapshots.examples import Dim, Draw
from keepstep.snapshots.network import Network, Observation, TraceRequest

# The tolerances, relative to an array's largest value. The coarse one is for floats of 16 bits or
# fewer. The network and its trace run the same operators, apart from fusion.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2
_BRANCH = (
    "Tracing keeps one path through Python code, so look for a branch on a size, or for state "
    "or randomness that is kept outside the framework"
)
_BACKWARD = (
    "A custom backward or a gradient hook is not kept. Write it with ordinary operations, as "
    "`x + (y - x).detach()` gives y the gradient of x"
)


def brief(error: BaseException) -> str:
    """Summarise a framework's error in one line."""
    if isinstance(error, UnfaithfulError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    wrapped = lines[0].startswith("in user code")  # TensorFlow puts a traceback first.
    starts = [
        i for i, line in enumerate(lines) if wrapped and "Error: " in line.split(" ")[0] + " "
    ]
    gist = lines[starts[-1]] if starts else f"{type(error).__name__}: {lines[0]}"
    return gist[:400].rstrip(".")


def check(network: Network, plan: TraceRequest, program: Program) -> None:
    """Raise `UnfaithfulError` unless a traced method matches the live one at several sizes.

    Both outputs and gradients are compared.
    """
    failure, compared = None, 0
    for sizes, is_fallback in _sizes(plan.dims):
        if is_fallback and compared > 1:
            continue
        try:
            live, loaded = _observe(network, plan, sizes, program)
        except Exception as error:  # The network itself does not take these sizes.
            failure = error
            continue
        if isinstance(loaded, MismatchError) and 1 in list(sizes.values())[1:]:
            continue  # The trace's own guards exclude a length of 1.
        shown = ", ".join(f"{dim.name} size {size}" for dim, size in sizes.items())
        _compare(live, loaded, f"at {shown}, " if shown else "")
        compared += 1
    if not compared:
        assert failure is not None
        raise UnfaithfulError(f"it could not be run to check it ({brief(failure)})") from failure


def _sizes(dims: tuple[Dim, ...]) -> Iterator[tuple[dict[Dim, int], bool]]:
    """Yield each set of input sizes to compare at, and whether that set is only a fallback.

    First every dynamic dimension gets a size that it was not traced with, and then each in turn
    gets size 1. The fallbacks are batch sizes 4 and 5. `check` uses them only while it has made
    fewer than two comparisons, as when the network rejects the earlier sizes.
    """
    traced = {dim: dim.size for dim in dims}
    yield {dim: dim.other for dim in dims}, False
    for dim in dims:
        yield traced | {dim: 1}, False
    for size in (4, 5) if dims else ():
        yield traced | {dims[0]: size}, True


def _observe(
    network: Network, plan: TraceRequest, sizes: dict[Dim, int], program: Program
) -> tuple[Observation, Observation | Exception]:
    """Run the live network and its trace on the same inputs, and return both results.

    Random inputs are tried first. If the network raises or returns NaN on all of those, the
    example's own values are used. If the trace fails, the second result is its error.
    """
    for draw in _draws():
        try:
            live, loaded = network.observe(plan, plan.example.leaves(sizes, draw), program)
        except Exception:
            continue
        if not any(_inexact(v) and np.isnan(v).any() for v in live.values.values()):
            return live, loaded
    return network.observe(plan, plan.example.leaves(sizes), program)


def _draws() -> Iterator[Draw]:
    """Yield functions that replace an array's values by random ones.

    The first draws floats from a normal distribution, and the second from between 0.1 and 0.9.
    """
    random = np.random.default_rng(0)

    def drawing(floats: Callable[[tuple[int, ...]], Array]) -> Draw:
        def draw(host: Array) -> Array:
            if _inexact(host):
                return floats(host.shape)
            if host.dtype.kind in "iu" and host.size:  # They may be indices, so stay in range.
                return random.integers(host.min(), host.max(), host.shape, host.dtype, True)
            return host

        return draw

    yield drawing(random.standard_normal)
    yield drawing(lambda shape: random.uniform(0.1, 0.9, shape))


def _inexact(array: Array) -> bool:
    return array.dtype.kind in "fc"


def _compare(live: Observation, loaded: Observation | Exception, where: str) -> None:
    """Raise `UnfaithfulError` if the trace's outputs or gradients differ from the network's.

    `where` describes the input sizes, and begins the message.
    """
    if isinstance(loaded, Exception):
        raise UnfaithfulError(
            f"{where}the network runs and its trace does not ({brief(loaded)}). {_BRANCH}"
        ) from loaded
    if live.values.keys() != loaded.values.keys() or live.constants != loaded.constants:
        raise UnfaithfulError(f"{where}its output is not nested as that of its trace. {_BRANCH}")
    tolerance = np.inf if live.random else _COARSE_TOLERANCE if live.coarse else _TOLERANCE
    for name, value in live.values.items():
        if problem := _difference(value, loaded.values[name], tolerance, 1e-3):
            raise UnfaithfulError(f"{where}{name} of its trace {problem}. {_BRANCH}")
    if isinstance(live.gradients, Exception):
        return
    if isinstance(loaded.gradients, Exception):
        raise UnfaithfulError(
            f"its trace has no gradients ({brief(loaded.gradients)}). {_BACKWARD}"
        ) from loaded.gradients
    # A gradient that is 0 in theory is rounding noise, whose scale depends on the other gradients.
    floor = 1e-3 * max(map(_largest, live.gradients.values()), default=0.0)
    for name in live.gradients | loaded.gradients:
        ours, theirs = loaded.gradients.get(name), live.gradients.get(name)
        ours = np.zeros_like(theirs) if ours is None else ours
        theirs = np.zeros_like(ours) if theirs is None else theirs
        if problem := _difference(theirs, ours, tolerance, floor):
            raise UnfaithfulError(f"{where}its trace's gradient for {name} {problem}. {_BACKWARD}")


def _largest(array: Array) -> float:
    """Return the largest finite absolute value in an array, or 0 if there is none."""
    sizes = np.abs(array)
    largest = float(sizes.max(initial=0))
    return largest if np.isfinite(largest) else float(sizes[np.isfinite(sizes)].max(initial=0))


def _difference(expected: Array, found: Array, tolerance: float, floor: float) -> str | None:
    """Describe how `found` differs from `expected`, or return `None` if they are close.

    Floats may differ by `tolerance` times the sum of `floor` and the largest expected magnitude.
    """
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    if tolerance == np.inf or np.array_equal(expected, found):
        return None
    if not _inexact(expected):
        return "has other values"
    scale = _largest(expected)
    if np.allclose(found, expected, rtol=0, atol=tolerance * (scale + floor), equal_nan=True):
        return None
    with np.errstate(invalid="ignore"):
        return f"is off by {np.abs(found - expected).max():.3g}, in values of up to {scale:.3g}"
