"""The packages of the `formats` extra, which are imported only when this format is used."""

from keepstep.runtime.errors import UnsupportedError

try:
    import cramjam
    import google_crc32c
    from google.protobuf import (
        descriptor_pb2,
        descriptor_pool,
        message,
        message_factory,
        text_format,
    )
except ImportError as error:
    raise UnsupportedError(
        f"TensorFlow's format needs a package that is missing ({error}). Run: pip install "
        "'keepstep[formats]'. TensorFlow itself is not needed."
    ) from error

__all__ = [
    "cramjam",
    "descriptor_pb2",
    "descriptor_pool",
    "google_crc32c",
    "message",
    "message_factory",
    "text_format",
]
