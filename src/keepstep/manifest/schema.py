"""The records of a manifest. `docs/format.md` is their specification."""

from msgspec import Struct

FORMAT_VERSION = 1

MAX_MANIFEST_BYTES = 1 << 30
MAX_ARRAYS = 5_000_000
MAX_DEPTH = 200
MAX_DIMENSIONS = 64
MAX_CHUNK_BYTES = 16 << 20

Shape = tuple[int, ...]


class NodeRef(Struct, tag="node", array_like=True, frozen=True, gc=False):
    """An edge to `Body.nodes[index]`."""

    index: int


class ArrayRef(Struct, tag="array", array_like=True, frozen=True, gc=False):
    """An edge to `Body.arrays[index]`."""

    index: int


class Atom(Struct, tag="atom", array_like=True, frozen=True, gc=False, omit_defaults=True):
    """An immutable value that JSON has no exact form for, as a kind, a text and parts."""

    kind: str
    text: str
    parts: "tuple[Key, ...]" = ()


Key = None | bool | int | float | str | Atom
Entry = None | bool | int | float | str | Atom | NodeRef | ArrayRef

# Stands for an array that did not exist yet, such as a lazy layer's weight.
UNBUILT = Atom("unbuilt", "")
# Stands for a function inside an object's state. A restore keeps the live one.
CODE = Atom("code", "")
# Stands, in memory only, for a value that belongs to another rank.
UNMAPPED = Atom("unmapped", "")
# Stands, in memory only, for state that another library's format leaves out on purpose.
ABSENT = Atom("absent", "")
# Likewise, for state without which a run does not go on exactly.
LOST = Atom("absent", "lost")
# The kind of atom that stands, in memory only, for a value that cannot be read. Its text says why.
UNREADABLE = "unreadable"


def is_unreadable(entry: Entry) -> bool:
    """Whether an entry stands for a value that cannot be read."""
    return type(entry) is Atom and entry.kind == UNREADABLE


class Owner(Struct, array_like=True, gc=False):
    """One parameter of an optimizer. With `slots`, it is the edge to that parameter's state.

    Attributes:
        array: The parameter's index in `Body.arrays`, if it was saved too.
        name: The optimizer's own name for the parameter, if it has one.
        shape: The parameter's shape, unless it was not built yet.
        group: Its position in the optimizer's `param_groups`.
        slots: The key of its slots in the optimizer's `state`, if it has any.
    """

    array: int | None
    name: str | None
    shape: Shape | None
    group: int
    slots: str | None


class Node(Struct, gc=False, omit_defaults=True):
    """A container or an object. Without `keys`, its children are known by position."""

    kind: str
    values: list[Entry]
    keys: list[Key] | None = None
    info: dict[str, Key] | None = None
    owners: list[Owner] | None = None


class ArrayInfo(Struct, array_like=True, gc=False, omit_defaults=True):
    """A whole array, however it is cut into chunks.

    Attributes:
        key: The first path at which the array was met.
        origin: The kind of object it came from, such as `numpy` or `torch.parameter`.
        role: `trainable` or `frozen` for a weight, and empty for plain data.
        device: The type of device it was on, and empty for the host.
        axes: If it was not in C order, its axes from the outermost in memory, such as `1 0`.
        place: For plain data, where it lay in the memory that it viewed. See `graph.places`.
    """

    key: str
    dtype: str
    shape: Shape
    origin: str
    role: str = ""
    device: str = ""
    axes: str = ""
    place: str = ""


class Box(Struct, array_like=True, frozen=True, gc=False):
    """A rectangular part of an array."""

    start: Shape
    shape: Shape


class Chunk(Struct, array_like=True, gc=False, omit_defaults=True):
    """Where one box of an array is stored. No box means the whole array."""

    array: int
    file: int
    offset: int
    size: int
    checksum: str
    box: Box | None = None


class DataFile(Struct, gc=False):
    """A safetensors file. Its header and its chunks cover every byte of it."""

    name: str
    size: int
    header_size: int
    header_checksum: str


class ChunkTable(Struct):
    """Data files and the chunks in them. `Chunk.file` is an index into `files`."""

    files: list[DataFile]
    chunks: list[Chunk]


class TableFile(Struct, gc=False):
    """A further `ChunkTable`, or a `RankGraph`, kept in a JSON file of its own."""

    name: str
    size: int
    checksum: str


class RankGraph(Struct):
    """The objects of one rank. Its arrays are among those of the `Body`."""

    root: Entry
    nodes: list[Node]
    metadata: Entry


class Body(Struct, omit_defaults=True):
    """The object graph, its arrays, and where their bytes are.

    Attributes:
        ranks: If several processes saved, each one's graph, or `None` if it is this one.
    """

    root: Entry
    nodes: list[Node]
    arrays: list[ArrayInfo]
    table: ChunkTable
    metadata: Entry = None
    more_tables: list[TableFile] = []
    ranks: list[TableFile | None] = []


class Lineage(Struct, frozen=True, omit_defaults=True):
    """Which run a checkpoint belongs to, and what its writer knew of that run's folder.

    Attributes:
        run: The run's id.
        attempt: The id of the stretch of training that wrote it. Each process begins a new attempt,
            and so does each restore.
        resumed_from: The save id of the checkpoint that the attempt restored.
        seen: For earlier attempts of the run, the highest order of theirs that this one had seen.
        seen_up_to: An order up to which it counts as having seen all. This keeps `seen` short.
        adopted: The checkpoints without a lineage that it took over, by the last half of their ids.
        passed_over: Like `seen`, for the other runs that this one was chosen over.
        mirror: A hash of the mirror's location, if the attempt had one.
        began_beside: The name of another library's latest checkpoint, if the run began in that
            folder without restoring it, and has not been resumed since.
    """

    run: str
    attempt: str
    resumed_from: str = ""
    seen: dict[str, int] = {}
    seen_up_to: int = 0
    adopted: frozenset[str] = frozenset()
    passed_over: dict[str, int] = {}
    mirror: str = ""
    began_beside: str = ""


class Head(Struct):
    """What a listing needs. A metric that is not finite is `"nan"`, `"inf"` or `"-inf"`.

    Attributes:
        finite: Whether the state shows no sign of divergence, or `None` if nobody looked.
        not_finite: The keys of the first few arrays that do show it.
        harmless_nan: The keys of the arrays that held NaN before, and so show nothing by it.
        lineage: Set if a manager or a trainer saved it, or if it was saved into their folder.
        linked_runs: The ids of the runs to which other managers were saving the same objects.
        previous_step: The step that the run had saved or restored before this one.
        auto_numbered: Whether `step` is only the next free number, and not a count of steps.
        weights_checksum: If it has metrics, a checksum of the weights that they were measured on.
    """

    version: int
    save_id: str
    order: int
    time: float
    step: int | None
    save_counter: int
    metrics: dict[str, float | str]
    data_size: int
    body_size: int = 0
    body_checksum: str = ""
    finite: bool | None = None
    not_finite: list[str] = []
    harmless_nan: list[str] = []
    lineage: Lineage | None = None
    linked_runs: list[str] = []
    previous_step: int | None = None
    auto_numbered: bool = False
    weights_checksum: str = ""
