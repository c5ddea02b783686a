"""Hooks for frameworks that offer none: methods that are wrapped for as long as they are needed.

They are put on classes, so nothing is added to a model, and it can be copied and pickled.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

# Called as `around(original, *args, **kwargs)` in the place of a method.
Around = Callable[..., Any]

_thread = threading.local()


class Patch(NamedTuple):
    """A method, a property's getter or a module's function, to wrap."""

    cls: Any
    name: str
    around: Around


def before(hook: Callable[[Any], None]) -> Around:
    """Call a hook with the object, and then the method."""

    def around(original: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        hook(self)
        return original(self, *args, **kwargs)

    return around


def after(hook: Callable[[Any], None]) -> Around:
    """Call the method, and then a hook with the object."""

    def around(original: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        hook(self)
        return result

    return around


def patched(*patches: Patch) -> contextlib.ExitStack:
    """Wrap some methods until the result is closed, or its block ends. That may be in any order."""
    # No generator, which the interpreter would close at its exit, when this module is half gone.
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.callback(_release, patch, _wrap(patch))
        return stack.pop_all()


def keep_from_autograph(function: Callable[..., object]) -> None:
    """Stop `tf.function` from rewriting a function, and all of keepstep below it, as graph code."""
    vars(function)["autograph_info__"] = None


class _Wrapper:
    """One wrapper around a method. Once it is no longer `wanted`, it only passes calls on."""

    def __init__(self, patch: Patch) -> None:
        cls, name, around = patch
        self.wanted = True
        self.replaced = vars(cls).get(name)
        attribute = getattr(cls, name) if self.replaced is None else self.replaced
        method = attribute.fget if isinstance(attribute, property) else attribute
        assert method is not None

        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(method, *args, **kwargs) if self.wanted else method(*args, **kwargs)

        keep_from_autograph(wrapper)
        self.attribute = attribute.getter(wrapper) if isinstance(attribute, property) else wrapper


# For each wrapped method, our wrappers from the innermost on.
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
    """Take off the unwanted wrappers that are outermost.

    One that another library has wrapped in turn has to stay, or that library's patch would go.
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
    """Patches that are turned on while values are pending."""

    def __init__(self, *patches: Patch) -> None:
        self._patches = patches
        self._stack: contextlib.ExitStack | None = None

    def __call__(self, wanted: bool) -> None:
        if wanted and self._stack is None:
            self._stack = patched(*self._patches)
        elif not wanted and self._stack is not None:
            stack, self._stack = self._stack, None
            stack.close()


def on_behalf(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a method in which one framework makes another's variables as parts of its own."""
    was, _thread.on_behalf = is_on_behalf(), True
    try:
        return original(*args, **kwargs)
    finally:
        _thread.on_behalf = was


def is_on_behalf() -> bool:
    """Whether new variables are parts of another framework's, which has the name for them."""
    return getattr(_thread, "on_behalf", False)
