"""The rarely needed settings of a save or a restore."""

from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from typing import Any

from keepstep.formats import table


@dataclass(frozen=True)
class CheckpointOptions:
    """Settings that most runs leave alone.

    ```python
    ckpt.write("model.safetensors", options=keepstep.CheckpointOptions(format="safetensors"))
    ```

    Attributes:
        format: The format to write: `"keepstep"`, `"tensorflow"`, `"safetensors"` or `"torch"`.
            The format to read is always told from the files.
        progress: Whether to show a progress bar on standard error. By default one appears
            when a blocking save or a restore has run for a second on a terminal.
        direct_io: Whether to write past the page cache where the file system allows it.
        storage: For a bucket, the keywords of `obstore.store.from_url`, such as `endpoint` and
            `retry_config`, or an obstore store for the whole bucket. By default they come from
            the environment.
        process_group: The `torch.distributed` group that saves and restores together. By default
            it is all processes of PyTorch, or else of JAX.
        local: Save and restore in this process alone, as under `if rank == 0:`.
        io_device: If set, as to `"/job:localhost"`, only the first rank touches storage, and
            does so for the others. `experimental_io_device` is another name for it.
        timeout: Seconds to wait for a rank that gives no sign of life.
    """

    format: str = "keepstep"
    _: KW_ONLY
    progress: bool | None = None
    direct_io: bool = True
    storage: Any = field(default=None, repr=False, hash=False)  # It may hold credentials.
    process_group: Any = None
    local: bool = False
    io_device: str | None = None
    experimental_io_device: InitVar[str | None] = None
    timeout: float = 300.0

    def __post_init__(self, experimental_io_device: str | None) -> None:
        object.__setattr__(self, "io_device", self.io_device or experimental_io_device)
        if not self.timeout > 0:
            raise ValueError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")
        if self.local and self.process_group is not None:
            raise ValueError("Pass local=True or a process_group, not both.")
        table.writable(self.format)


def alone(options: CheckpointOptions | None) -> CheckpointOptions:
    """The same settings, for something that one process does whatever job it is part of."""
    return replace(options or CheckpointOptions(), local=True, process_group=None, io_device=None)


def __getattr__(name: str) -> tuple[str, ...]:
    # `FORMATS` is worked out when it is asked for, since that imports every format.
    if name != "FORMATS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return table.writable_names()
