"""The records of a manifest. `docs/format.md` is their specification."""

from msgspec import Struct

FORMAT_VERSION = 1
# The version of a checkpoint that has columns, which a reader of version 1 would misread.
COLUMNS_VERSION = 2

MAX_MANIFEST_BYTES = 1 << 30
MAX_ARRAYS = 5_000_000
MAX_DEPTH = 200
MAX_DIMENSIONS = 64
MAX_CHUNK_BYTES = 16 << 20

Shape = tuple[int, ...]


class NodeRef(Struct, tag="node", array_like=True, frozen=True, gc=False):
    """A reference to `Body.nodes[index]`."""

    index: int


class ArrayRef(Struct, tag="array", array_like=True, frozen=True, gc=False):
    """A reference to `Body.arrays[index]`."""

    index: int


class Atom(Struct, tag="atom", array_like=True, frozen=True, gc=False, omit_defaults=True):
    """An immutable value that JSON cannot represent exactly, encoded as a kind, text and parts."""

    kind: str
    text: str
    parts: "tuple[Key, ...]" = ()


Key = None | bool | int | float | str | Atom
Entry = None | bool | int | float | str | Atom | NodeRef | ArrayRef

# A placeholder for an array that did not exist yet, such as a lazy layer's weight.
UNBUILT = Atom("unbuilt", "")
# A placeholder for a function inside an object's state. A restore keeps the live function.
CODE = Atom("code", "")
# A placeholder, never stored, for a value that belongs to another rank.
UNMAPPED = Atom("unmapped", "")
# A placeholder, never stored, for state that another library's format omits on purpose.
ABSENT = Atom("absent", "")
# Like `ABSENT`, for omitted state that an exact resume needs.
LOST = Atom("absent", "lost")
# The kind of the placeholder, never stored, for a value that cannot be read. The atom's text gives
# the reason.
UNREADABLE = "unreadable"


def is_unreadable(entry: Entry) -> bool:
    """Whether an entry is the placeholder for a value that cannot be read."""
    return type(entry) is Atom and entry.kind == UNREADABLE


class Owner(Struct, array_like=True, gc=False):
    """One parameter of an optimizer, and the link to that parameter's optimizer state.

    Attributes:
        array: The parameter's index in `Body.arrays`, if it was saved too.
        name: The optimizer's own name for the parameter, if it has one.
        shape: The parameter's shape, unless it was not built yet.
        group: The index of the parameter's group in the optimizer's `param_groups`.
        slots: The parameter's key in the optimizer's `state`, if it has optimizer state.
    """

    array: int | None
    name: str | None
    shape: Shape | None
    group: int
    slots: str | None


class Node(Struct, gc=False, omit_defaults=True):
    """A container or an object. If `keys` is `None`, its children are identified by position.

    `info` has facts about the object, such as its class. Only an optimizer has `owners`, with one
    record for each of its parameters.
    """

    kind: str
    values: list[Entry]
    keys: list[Key] | None = None
    info: dict[str, Key] | None = None
    owners: list[Owner] | None = None


class ArrayInfo(Struct, array_like=True, gc=False, omit_defaults=True):
    """The description of a whole array, independent of how it is cut into chunks.

    Attributes:
        key: The first path at which the save found the array.
        origin: The kind of object it came from, such as `numpy` or `torch.parameter`.
        role: `trainable` or `frozen` for a weight, and empty for plain data.
        device: The type of device it was on, and empty for the host.
        axes: For an array that was not in C order, its axes from the outermost to the innermost in
            memory, such as `1 0`.
        place: For plain data, the array's position in the allocation that it was a view of. See
            `graph.view_positions`.
        needs_mark: Whether it is a copy of a trainable weight, or the optimizer state of a shard.
            If such an array differs between ranks, it fits no other world size.
    """

    key: str
    dtype: str
    shape: Shape
    origin: str
    role: str = ""
    device: str = ""
    axes: str = ""
    place: str = ""
    needs_mark: bool = False


class Box(Struct, array_like=True, frozen=True, gc=False):
    """A rectangular slice of an array."""

    start: Shape
    shape: Shape


class Chunk(Struct, array_like=True, gc=False, omit_defaults=True):
    """Where one box of an array is stored. If `box` is `None`, the chunk is the whole array."""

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
    """A separate JSON file that holds an additional `ChunkTable` or a `RankGraph`."""

    name: str
    size: int
    checksum: str


class Layout(Struct, gc=False):
    """How some sharded arrays of one shape are cut into chunks, and which table has each chunk.

    Attributes:
        arrays: Their indices in `Body.arrays`.
        boxes: For each chunk in turn, the table's position in `Body.more_tables`, the box's start
            and the box's shape, all in one flat list.
    """

    arrays: list[int]
    boxes: list[int]


class ChunkIndex(Struct):
    """A summary of `Body.more_tables`, with which a reader finds the few tables that it needs.

    Attributes:
        files: The data files of each table.
        chunks: The chunks of the arrays that are not sharded. `Chunk.file` counts through the files
            of all tables.
    """

    files: list[list[DataFile]]
    chunks: list[Chunk]
    layouts: list[Layout]


class RankGraph(Struct):
    """The object graph of one rank. Its array references index `Body.arrays`."""

    root: Entry
    nodes: list[Node]
    metadata: Entry


class Body(Struct, omit_defaults=True):
    """The object graph, its arrays, and where their bytes are.

    Attributes:
        ranks: If several processes saved, the file with each rank's graph. `None` means that the
            rank has this body's graph.
    """

    root: Entry
    nodes: list[Node]
    arrays: list[ArrayInfo]
    table: ChunkTable
    metadata: Entry = None
    more_tables: list[TableFile] = []
    ranks: list[TableFile | None] = []
    index: ChunkIndex | None = None


class Lineage(Struct, frozen=True, omit_defaults=True):
    """Which run a checkpoint belongs to, and what its writer knew about that run's folder.

    Attributes:
        run: The run's id.
        attempt: The id of the attempt, or uninterrupted period of training, that wrote the
            checkpoint. Each new process and each restore starts a new attempt.
        resumed_from: The save id of the checkpoint that the attempt restored.
        seen: For each earlier attempt of the run, the highest sequence number (`Head.order`) among
            its checkpoints that this attempt had seen.
        seen_up_to: All checkpoints up to this sequence number count as seen. This keeps `seen`
            short.
        adopted: The checkpoints that have no `Lineage` of their own and that the run has taken
            over, identified by the second half of their save ids.
        passed_over: Like `seen`, for the other runs that were skipped when this run was chosen.
        mirror: A hash of the mirror's location, if the attempt had one.
        began_beside: The name of another library's latest checkpoint, if this run started in the
            same folder without restoring that checkpoint, and has not been resumed since.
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
    """The manifest header, which has everything needed to list a checkpoint.

    `order` is the sequence number that checkpoints sort by. A metric that is not finite is stored
    as `"nan"`, `"inf"` or `"-inf"`.

    Attributes:
        finite: Whether the state shows no sign of divergence, or `None` if that was not checked.
        not_finite: The keys of the first few arrays that show divergence.
        harmless_nan: The keys of the arrays that already held NaN earlier in the run, so that a NaN
            in them is no sign of divergence.
        lineage: Set if a manager or a trainer saved the checkpoint, or if it was saved into the
            folder of one.
        linked_runs: The ids of the runs to which other managers were saving the same objects.
        previous_step: The step that the run had saved or restored before this one.
        auto_numbered: Whether `step` is only the next free number, and not a count of steps.
        weights_checksum: If there are metrics, a checksum of the weights that they were measured
            on.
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
