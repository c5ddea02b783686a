"""Finding the variables of the user's script, in the frames above a call to keepstep.

The search also looks a few levels into containers and plain objects, such as a trainer's `self`.
It runs none of their code.
"""

import dataclasses
import os
import re
import sys
from collections import ChainMap, deque
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace
from types import FrameType, GeneratorType, ModuleType, SimpleNamespace
from typing import Any

from keepstep.checks.untracked_state import expressions
from keepstep.checks.untracked_state.library_attributes import is_library_attribute
from keepstep.data.loader import ResumableLoader
from keepstep.graph import readonly, registry
from keepstep.graph.adapter import ArrayAdapter, DataAdapter, SettingsAdapter
from keepstep.graph.introspection import (
    attributes_of,
    is_code,
    is_installed,
    is_installed_class,
    is_standard,
    locals_of,
    package_of,
)
from keepstep.proof import loops
from keepstep.proof.records import Kind

_MOST_VISITS = 600
_MOST_ITEMS = 16
_DEPTH, _ENVIRONMENT_DEPTH = 4, 16
_NUMBERS = (int, float, bool)


@dataclass(slots=True)
class Variable:
    """A variable, or a part of one.

    Attributes:
        root: The file, the function and the name of the variable that it is a part of.
        name: A Python expression for it, such as `self.envs[0]`.
        is_carried: Whether the loop reads `root` before it assigns it, or `None` if the loop does
            not mention it.
        holder: If it is an attribute: the expression for its object, and its own name.
        subject: The environment, the iterator or the user's plain object that it is a part of.
        is_public: Whether no private attribute of a library's object leads to it.
        is_users: Whether no library's object leads to it at all.
        iterated: The `id` of each object that a `for` loop around the call iterates over.
        enters_loop: Whether a loop follows in its frame, and nothing uses it before that loop.
        is_set_outside: Whether the innermost loop only reads `root`, which an outer loop assigns.
        skipped: The `id` of each object to leave out, since a trainer saves it in its own way.
        is_audited: Whether it is below a tracked object, and so left to the untracked-state check.
    """

    root: tuple[str, str, str]
    name: str
    value: Any
    is_carried: bool | None
    kind: Kind = "numbers"
    holder: tuple[str, str] | None = None
    subject: "Variable | None" = None
    is_public: bool = True
    is_users: bool = True
    iterated: Set[int] = frozenset()
    skipped: Set[int] = frozenset()
    is_audited: bool = False
    enters_loop: bool = False
    is_set_outside: bool = False

    @property
    def is_advancing(self) -> bool:
        """Whether the loop takes its batches from this loader, which has no state to compare."""
        is_read = hasattr(type(self.value), "__next__") and bool(
            self.is_carried and not self.holder
        )
        return self.kind == "loader" and (is_read or id(self.value) in self.iterated)

    @property
    def key(self) -> str:
        """A name for it that is the same in the next process."""
        return f"{os.path.basename(self.root[0])}:{self.root[1]}:{self.name}"


@dataclass
class Tracked:
    """What a save holds, so that a search can leave it out.

    Attributes:
        partly: The keys of the subjects of which some part is tracked. `search` fills it.
    """

    capture: readonly.ReadOnlyCapture

    def __post_init__(self) -> None:
        self.partly: set[str] = set()
        self.attributes: dict[int, set[str]] = {}
        for one in self.capture.stateful_objects:
            if one.subject is not one.obj and isinstance(one.state, dict):
                self.attributes.setdefault(id(one.subject), set()).update(one.state)
                if isinstance(one.subject, ModuleType):  # The script's global variables.
                    self.attributes[id(vars(one.subject))] = self.attributes[id(one.subject)]

    def record_part_of(self, subject: Variable | None) -> None:
        """Record that a part of a subject is tracked, and so of each subject around that one."""
        while subject is not None:
            self.partly.add(subject.key)
            subject = subject.subject

    def has(self, value: object) -> bool:
        """Whether the save holds an object, or the one that it wraps."""
        if type(value) in _NUMBERS:
            return False
        if self.capture.has(value):
            return True
        adapter = registry.adapter_for_class(type(value))
        if isinstance(adapter, ArrayAdapter):
            return self.capture.index_of(value) is not None
        return adapter.stateful and self.capture.has(registry.resolve(value, "")[1])


def of_script(tracked: Tracked | None = None) -> list[Variable]:
    """Return the variables of the user's frames, and the global variables of their modules."""
    found: dict[tuple[str, str, str], Variable] = {}
    modules: dict[int, tuple[str, dict[str, Any], dict[str, bool]]] = {}
    iterated: set[int] = set()
    by_scope: dict[tuple[str, str], loops.Loops] = {}
    for frame in _users_frames():
        code, around = frame.f_code, loops.around(frame.f_code, frame.f_lasti)
        # A notebook's globals belong to no file, and each of its cells has another file name.
        file = str(frame.f_globals.get("__file__") or frame.f_globals.get("__name__"))
        carried = modules.setdefault(id(frame.f_globals), (file, frame.f_globals, {}))[2]
        local = {} if code.co_name == "<module>" else locals_of(frame)
        iterated.update(
            _iterated(names, ChainMap(local, frame.f_globals)) for names in around.iterated
        )
        scope = (file, "") if code.co_name == "<module>" else (code.co_filename, code.co_name)
        by_scope.setdefault(scope, around)
        for name in around.carried.keys() - local.keys():
            carried.setdefault(name, around.carried[name])
        for name, value in local.items():
            if not name.isidentifier():  # The compiler or pytest has made it.
                continue
            root = code.co_filename, code.co_name, name
            found.setdefault(root, Variable(root, name, value, around.carried.get(name)))
    for file, variables, carried in modules.values():
        saved = tracked.attributes.get(id(variables), ()) if tracked else ()
        for name, value in list(variables.items()):
            # A notebook keeps its outputs and its history under such names.
            is_hidden = name[:1] == "_" or name in ("In", "Out") or not name.isidentifier()
            if not is_hidden and name not in saved:
                found[file, "", name] = Variable((file, "", name), name, value, carried.get(name))
    for variable in found.values():
        if type(variable.value) is GeneratorType and variable.is_carried:
            iterated.update(_used_by(variable.value))
        variable.iterated = iterated
        if own := by_scope.get(variable.root[:2]):
            variable.enters_loop = variable.name in own.entering
            variable.is_set_outside = variable.name in own.set_outside
    # An object with several names gets the one that is most likely where the Checkpoint is made.
    return sorted(found.values(), key=lambda one: (one.name != "self", bool(one.root[1])))


def _iterated(names: tuple[str, ...], variables: Mapping[str, object]) -> int:
    """Return the `id` of the object with a dotted name, or of what it shows a progress bar for."""
    value = variables.get(names[0])
    for name in names[1:]:
        value = attributes_of(value).get(name)
    is_bar = type(value) is not ResumableLoader and "iterable" in attributes_of(value)
    return id(attributes_of(value)["iterable"] if is_bar else value)


def _used_by(generator: "GeneratorType[object, object, object]") -> Iterator[int]:
    """Yield the `id` of each object that a generator names, such as a loader that it repeats."""
    if (frame := generator.gi_frame) is not None:
        yield from map(id, locals_of(frame).values())
        yield from (id(frame.f_globals.get(name)) for name in frame.f_code.co_names)


def _users_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_main = frame.f_globals.get("__name__") == "__main__"
        if is_main or not is_installed(frame.f_code.co_filename):
            yield frame
        if is_main and frame.f_code.co_name == "<module>":
            return  # Any further frames are those of a debugger or a launcher.
        frame = frame.f_back


def search(roots: list[Variable], tracked: Tracked | None = None) -> list[Variable]:
    """Return the objects and values in and below some variables, each with its `kind`.

    Temporaries are left out, and so is whatever is `tracked`.
    """
    found, seen, visits = [], set[int](), _MOST_VISITS
    queue = deque((root, 0) for root in roots if root.is_carried is not False)
    while queue and visits:
        variable, depth = queue.popleft()
        value, cls = variable.value, type(variable.value)
        if id(value) in variable.skipped:
            continue
        if cls in _NUMBERS:
            found.append(variable)
        elif id(value) in seen:
            if tracked and variable.subject and not _is_a_space(variable) and _is_object(value):
                tracked.record_part_of(variable.subject)  # It is judged under its other name.
        elif not (value is None or _is_never_state(value)):
            seen.add(id(value))
            visits -= 1
            try:
                leaf, parts = _expand(variable, tracked)
            except Exception:  # An unusual object can raise anything when it is inspected.
                continue
            found += [leaf] if leaf else []
            subject = parts[0].subject if parts else None
            if depth < (
                _ENVIRONMENT_DEPTH if subject and subject.kind == "environment" else _DEPTH
            ):
                queue += [(part, depth + 1) for part in parts]
    return found


def _is_a_space(variable: Variable) -> bool:
    """Whether it belongs to an action or observation space, which an environment only holds."""
    return "_space" in variable.name


def _is_never_state(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, str | bytes | ModuleType | type):
        return True
    if package_of(cls) == "keepstep":
        return cls is not ResumableLoader and not hasattr(cls, "zero_grad")
    is_opaque = is_standard(cls) and cls is not SimpleNamespace and not registry.knows(cls)
    return is_opaque or is_code(value)


def _expand(variable: Variable, tracked: Tracked | None) -> tuple[Variable | None, list[Variable]]:
    """Return the variable with its kind if it is to be recorded whole, and any parts to search."""
    value, cls = variable.value, type(variable.value)
    is_tracked = tracked is not None and tracked.has(value)
    if tracked and not _is_a_space(variable) and (is_tracked or id(value) in tracked.attributes):
        tracked.record_part_of(variable.subject)
    if cls is ResumableLoader:  # Its data may be drawn anew at each start.
        inner = _attribute(_as_data(variable), "iterable", value.iterable)
        return None if is_tracked else replace(variable, kind="loader"), [inner]
    if is_tracked:
        return None, []
    adapter = registry.adapter_for_class(cls)
    if hasattr(cls, "__iter__") and "dataset" in attributes_of(value) and not adapter.stateful:
        dataset = _attribute(_as_data(variable), "dataset", value.dataset)
        return replace(variable, kind="loader"), [dataset]
    if adapter.stateful:
        is_loader = hasattr(cls, "__next__") or (
            hasattr(cls, "__iter__") and not readonly.is_module(cls) and not hasattr(cls, "sample")
        )
        return replace(variable, kind="loader" if is_loader else "object"), []
    if registry.knows(cls):
        if parts := _items_with_objects(variable, adapter):
            return None, parts
        return replace(variable, kind="arrays" if holds_arrays(value) else "numbers"), []
    return None, _parts_of_plain_object(variable, tracked)


def _parts_of_plain_object(variable: Variable, tracked: Tracked | None) -> list[Variable]:
    cls: type = type(variable.value)
    held = attributes_of(variable.value)
    saved = tracked.attributes.get(id(variable.value)) if tracked else None
    if variable.subject is None or variable.subject.kind == "object":
        kind: Kind | None = None if is_installed_class(cls) else "object"
        if hasattr(cls, "reset") and hasattr(cls, "step"):
            kind = "environment"
        elif hasattr(cls, "__next__"):
            kind = "loader"
        variable = replace(variable, subject=kind and replace(variable, kind=kind, subject=None))
        if tracked and saved is not None:
            tracked.partly.add(variable.key)
    elif variable.holder and hasattr(cls, "unwrapped") and _is_base_environment(variable.value):
        name = re.sub(r"(\.env)+$", ".unwrapped", variable.name)
        base = replace(variable, name=name, kind="environment")
        variable = replace(base, subject=base)
        if tracked and saved is not None:
            tracked.partly.add(base.key)
    variable = replace(variable, is_audited=variable.is_audited or saved is not None)
    parts = []
    for name in held.keys() - (saved or set()):
        parts.append(part := _attribute(variable, name, held[name]))
        if is_installed_class(cls) or is_library_attribute(cls, name):
            part.is_users, part.is_public = False, part.is_public and name[0] != "_"
    return sorted(parts, key=lambda part: part.name)


def _is_base_environment(env: object) -> bool:
    return hasattr(type(env), "step") and not {"env", "envs", "venv"} & attributes_of(env).keys()


def _as_data(variable: Variable) -> Variable:
    """Return a loader as the holder of its data, which has no state that the script must track."""
    return replace(variable, is_audited=True, is_public=False, is_users=False)


def _attribute(variable: Variable, name: str, value: object) -> Variable:
    expression = expressions.attribute(variable.name, variable.value, name)
    return replace(variable, name=expression, value=value, holder=(variable.name, name))


def _items_with_objects(variable: Variable, adapter: object) -> list[Variable]:
    """Return the items of a short container that has more than data, such as two optimizers."""
    value = variable.value
    if isinstance(value, Mapping | list | tuple):
        if len(value) > _MOST_ITEMS:
            return []
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = [
            replace(variable, name=expressions.item(variable.name, key), value=item, holder=None)
            for key, item in items
            if type(key) in (str, int)
        ]
    elif dataclasses.is_dataclass(value) or isinstance(adapter, SettingsAdapter):
        parts = [_attribute(variable, name, item) for name, item in attributes_of(value).items()]
    else:
        return []
    return parts if any(_is_object(part.value) for part in parts) else []


def _is_object(value: object) -> bool:
    cls = type(value)
    if registry.knows(cls):
        return registry.adapter_for_class(cls).stateful
    return not _is_never_state(value) and package_of(cls) != "optax"


def holds_arrays(value: Any, depth: int = 6) -> bool:
    """Whether a value is or holds an array that is more than a scalar, such as a JAX key."""
    if not registry.knows(type(value)):
        return False
    adapter, value = registry.resolve(value, "")
    if isinstance(adapter, ArrayAdapter):
        return bool(adapter.view(value).shape)
    if not (depth and isinstance(adapter, DataAdapter)):
        return False
    if isinstance(value, list | deque):
        return bool(value) and holds_arrays(value[0], depth - 1)
    children = adapter.children(value)
    items = list(children.values() if isinstance(children, dict) else children)
    return any(holds_arrays(item, depth - 1) for item in items[:_MOST_ITEMS])
