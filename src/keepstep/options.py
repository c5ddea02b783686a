"""The rarely needed settings of a save or a restore."""

from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from typing import Any

from keepstep.formats import table
from keepstep.formats.write_plan import MAX_SHARD_BYTES
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.outages import RETRY_SECONDS

# The unsupported TensorFlow options and their remedies, in the order of the dataclass's fields.
_REFUSED = {
    "experimental_write_callbacks": "Pass on_save= to a CheckpointManager.",
    "experimental_skip_slot_variables": "Leave the optimizer out, or name it in keep_live=.",
    "experimental_sharding_callback": "Leave it out: keepstep sizes its own files.",
}


@dataclass(frozen=True)
class CheckpointOptions:
    """Settings that most runs leave alone.

    Attributes:
        format: The format to write: `"keepstep"`, `"tensorflow"`, `"safetensors"`, `"torch"` or
            `"huggingface"`. The format to read is always detected from the files.
        max_shard_bytes: In the huggingface format, the size above which weights are sharded.
        progress: Whether to show a progress bar on standard error. By default one appears
            when a blocking save or a restore has run for a second on a terminal.
        direct_io: Whether writes and `load` bypass the page cache, where the file system allows it.
        storage: For a bucket, the keywords of `obstore.store.from_url`, such as `endpoint` and
            `region`, or an obstore store for the whole bucket. By default they come from the
            environment, and for S3 from the AWS profile, which `profile` can name.
        retry_seconds: How long to keep retrying while a bucket, or a mirror on a mounted file
            system, does not respond. A `retry_config` in `storage` overrides it.
        process_group: The `torch.distributed` group that saves and restores together. By default
            it is all processes of PyTorch, or else of JAX.
        local: Save and restore in this process alone, as under `if rank == 0:`.
        io_device: If set, for example to `"/job:localhost"`, rank 0 does the I/O for all ranks.
            `experimental_io_device` is another name for it.
        timeout: Seconds to wait for a rank that sends no heartbeat.
        enable_async: Save in the background, as with `blocking=False`.
            `experimental_enable_async_checkpoint` is another name for it. TensorFlow's other
            experimental options are refused, each with what to use instead.

    Raises:
        UnsupportedError: The format cannot be written, or an option of TensorFlow's is refused.
        ValueError: A time is out of range, or `local` is passed with a `process_group`.

    Examples:
        >>> options = keepstep.CheckpointOptions(format="safetensors")
        >>> keepstep.save("model.safetensors", torch.nn.Linear(2, 2), options=options)
        '.../model.safetensors'
    """

    format: str = "keepstep"
    _: KW_ONLY
    max_shard_bytes: int = MAX_SHARD_BYTES
    progress: bool | None = None
    direct_io: bool = True
    storage: Any = field(default=None, repr=False, hash=False)  # It may hold credentials.
    retry_seconds: float = RETRY_SECONDS
    process_group: object = None
    local: bool = False
    io_device: str | None = None
    experimental_io_device: InitVar[str | None] = None
    timeout: float = 300.0
    enable_async: bool = False
    experimental_enable_async_checkpoint: InitVar[bool] = False
    experimental_write_callbacks: InitVar[object] = None
    experimental_skip_slot_variables: InitVar[bool] = False
    experimental_sharding_callback: InitVar[object] = None

    def __post_init__(
        self, experimental_io_device: str | None, is_async: bool, *refused: object
    ) -> None:
        for (name, remedy), value in zip(_REFUSED.items(), refused, strict=True):
            if value:
                raise UnsupportedError(f"keepstep has no CheckpointOptions({name}=). {remedy}")
        object.__setattr__(self, "enable_async", self.enable_async or is_async)
        object.__setattr__(self, "io_device", self.io_device or experimental_io_device)
        if not self.timeout > 0:
            raise ValueError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")
        if not 0 <= self.retry_seconds <= 86_400:
            raise ValueError(f"retry_seconds must be from 0 to a day, not {self.retry_seconds!r}.")
        if self.local and self.process_group is not None:
            raise ValueError("Pass local=True or a process_group, not both.")
        table.writable(self.format)


def alone(options: CheckpointOptions | None) -> CheckpointOptions:
    """Return the same options for an operation that this process does without the other ranks."""
    return replace(options or CheckpointOptions(), local=True, process_group=None, io_device=None)
