"""Temporary monkey patches, for frameworks that offer no hooks.

Patches are applied to classes, so nothing is added to a model, and it can be copied and pickled.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

# A function that is called as `around(original, *args, **kwargs)` instead of a method.
Around = Callable[..., object]

_thread = threading.local()


class Patch(NamedTuple):
    """Names a method, a property's getter or a module's function, and the wrapper for it."""

    cls: Any
    name: str
    around: Around


def before(hook: Callable[[Any], None]) -> Around:
    """Return a wrapper that calls `hook(self)` before the method."""

    def around(
        original: Callable[..., object], self: object, /, *args: object, **kwargs: object
    ) -> object:
        hook(self)
        return original(self, *args, **kwargs)

    return around


def after(hook: Callable[[Any], None]) -> Around:
    """Return a wrapper that calls `hook(self)` after the method."""

    def around(
        original: Callable[..., object], self: object, /, *args: object, **kwargs: object
    ) -> object:
        result = original(self, *args, **kwargs)
        hook(self)
        return result

    return around


def patched(*patches: Patch) -> contextlib.ExitStack:
    """Apply patches until the returned stack is closed. Stacks may be closed in any order."""
    # This is not a generator, because the interpreter would close a generator at exit, when this
    # module is already partly torn down.
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.callback(_release, patch, _wrap(patch))
        return stack.pop_all()


def keep_from_autograph(function: Callable[..., object]) -> None:
    """Stop `tf.function` from converting a function, and the code that it calls, to graph code."""
    vars(function)["autograph_info__"] = None


class _Wrapper:
    """One wrapper around a method. Once `wanted` is false, it only forwards calls."""

    def __init__(self, patch: Patch) -> None:
        cls, name, around = patch
        self.wanted = True
        self.replaced = vars(cls).get(name)
        attribute = getattr(cls, name) if self.replaced is None else self.replaced
        method = attribute.fget if isinstance(attribute, property) else attribute
        assert method is not None

        @functools.wraps(method)
        def wrapper(*args: object, **kwargs: object) -> object:
            return around(method, *args, **kwargs) if self.wanted else method(*args, **kwargs)

        keep_from_autograph(wrapper)
        self.attribute = attribute.getter(wrapper) if isinstance(attribute, property) else wrapper


# keepstep's wrappers around each patched method, innermost first.
_wrapped: dict[tuple[type, str], list[_Wrapper]] = {}


def _wrap(patch: Patch) -> _Wrapper:
    wrapper = _Wrapper(patch)
    _wrapped.setdefault((patch.cls, patch.name), []).append(wrapper)
    setattr(patch.cls, patch.name, wrapper.attribute)
    return wrapper


def _release(patch: Patch, wrapper: _Wrapper) -> None:
    wrapper.wanted = False
    _unwrap(patch.cls, patch.name)


def _unwrap(cls: type, name: str) -> None:
    """Remove the outermost wrappers that are no longer wanted.

    A wrapper that another library has wrapped in turn has to stay, because removing it would also
    remove that library's patch.
    """
    wrappers = _wrapped[cls, name]
    for wrapper in wrappers[::-1]:
        if not wrapper.wanted and vars(cls).get(name) is wrapper.attribute:
            wrappers.remove(wrapper)
            if wrapper.replaced is None:
                delattr(cls, name)
            else:
                setattr(cls, name, wrapper.replaced)
    if not wrappers:
        del _wrapped[cls, name]


class Switch:
    """A set of patches that is applied by calling it with `True`, and removed with `False`.

    The frameworks' hooks use one to patch methods only while restored values are pending.
    """

    def __init__(self, *patches: Patch) -> None:
        self._patches = patches
        self._stack: contextlib.ExitStack | None = None

    def __call__(self, wanted: bool) -> None:
        if wanted and self._stack is None:
            self._stack = patched(*self._patches)
        elif not wanted and self._stack is not None:
            stack, self._stack = self._stack, None
            stack.close()


def without_creation_hooks(
    original: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Call `original`, with `creation_hooks_off()` true on this thread during the call.

    The hooks that restore new variables skip those that are created during such a call. Use it, for
    example, as the `around` of the method in which Keras creates the TensorFlow variable behind one
    of its own.
    """
    was, _thread.without_creation_hooks = creation_hooks_off(), True
    try:
        return original(*args, **kwargs)
    finally:
        _thread.without_creation_hooks = was


def creation_hooks_off() -> bool:
    """Whether this thread is inside `without_creation_hooks`."""
    return getattr(_thread, "without_creation_hooks", False)
