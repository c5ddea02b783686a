"""The format's protocol buffers, in a private pool so that they cannot clash with TensorFlow's.

Only the fields that keepstep uses are declared. Strings are declared as bytes, since they need not
be valid UTF-8.
"""

from typing import Any

from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.tensorflow.dependencies import (
    descriptor_pb2,
    descriptor_pool,
    message,
    message_factory,
)

# The fields of each message by number, as a type and a name. A star marks a repeated field.
_FIELDS = {
    "Version": {1: "int32 producer", 2: "int32 min_consumer", 3: "*int32 bad_consumers"},
    # TensorFlow ignores the last field, in which keepstep stores its manifest header and graph.
    "Header": {1: "int32 shards", 2: "int32 big_endian", 3: "Version version", 2000: "bytes notes"},
    "Dimension": {1: "int64 size"},
    "Shape": {2: "*Dimension dimensions"},
    "Range": {1: "int64 start", 2: "int64 length"},
    "Slice": {1: "*Range ranges"},
    "Entry": {
        1: "int32 dtype",
        2: "Shape shape",
        3: "int32 shard",
        4: "int64 offset",
        5: "int64 size",
        6: "fixed32 crc",
        7: "*Slice slices",
    },
    "Tensor": {1: "int32 dtype", 2: "Shape shape", 4: "bytes content"},
    "Child": {1: "int32 node", 2: "bytes name"},
    "Attribute": {1: "bytes name", 2: "bytes full_name", 3: "bytes key"},
    "Slot": {1: "int32 variable", 2: "bytes name", 3: "int32 node"},
    "Object": {
        1: "*Child children",
        2: "*Attribute attributes",
        3: "*Slot slots",
        5: "Flag valued",
    },
    "Flag": {1: "bool value"},
    "Graph": {1: "*Object nodes"},
    "State": {
        1: "bytes model_checkpoint_path",
        2: "*bytes all_model_checkpoint_paths",
        3: "*double all_model_checkpoint_timestamps",
        4: "double last_preserved_timestamp",
    },
}


def _classes() -> dict[str, Any]:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="bundle.proto", package="bundle")
    for name, fields in _FIELDS.items():
        record = file.message_type.add(name=name)
        for number, text in fields.items():
            kind, label = text.lstrip("*").split()
            added = record.field.add(name=label, number=number)
            added.label = field.LABEL_REPEATED if text[0] == "*" else field.LABEL_OPTIONAL
            if kind in _FIELDS:
                added.type, added.type_name = field.TYPE_MESSAGE, f".bundle.{kind}"
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    find = pool.FindMessageTypeByName
    return {name: message_factory.GetMessageClass(find(f"bundle.{name}")) for name in _FIELDS}


_CLASSES = _classes()
Header, Entry, Tensor = _CLASSES["Header"], _CLASSES["Entry"], _CLASSES["Tensor"]
Graph, State = _CLASSES["Graph"], _CLASSES["State"]


def parse(record: Any, data: bytes) -> Any:
    """Parse `data` as the message class `record`."""
    try:
        return record.FromString(data)
    except message.DecodeError:
        raise MalformedError(f"it holds a malformed {record.__name__.lower()} record") from None


def shape(lengths: tuple[int, ...]) -> dict[str, list[dict[str, int]]]:
    """Convert a shape to the value of a message's `shape` field."""
    return {"dimensions": [{"size": length} for length in lengths]}


def shape_of(record: Any) -> tuple[int, ...]:
    """Return the `shape` field of a message as a tuple."""
    return tuple(dimension.size for dimension in record.shape.dimensions)


def text(name: bytes) -> str:
    """Decode a stored name, and escape any bytes that are not UTF-8."""
    return name.decode(errors="backslashreplace")
