"""The rarely needed settings of a save or a restore."""

from dataclasses import KW_ONLY, dataclass

from keepstep.errors import UnsupportedError

FORMATS = ("keepstep", "tensorflow", "safetensors", "torch")


@dataclass(frozen=True)
class CheckpointOptions:
    """Settings that most runs leave alone.

    Attributes:
        format: The format to write: `"keepstep"`, `"tensorflow"`, `"safetensors"` or `"torch"`.
            The format to read is always told from the files.
        progress: Whether to show a progress bar on standard error. By default one appears
            when a blocking save or a restore has run for a second on a terminal.
        direct_io: Whether to write past the page cache where the file system allows it.
    """

    format: str = "keepstep"
    _: KW_ONLY
    progress: bool | None = None
    direct_io: bool = True

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            known = ", ".join(map(repr, FORMATS))
            raise UnsupportedError(f"Cannot write the format {self.format!r}. Use one of {known}.")
