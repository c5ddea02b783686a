"""The options of a restore that affect matching, and how they map live paths to saved paths."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from keepstep.manifest import paths
from keepstep.manifest.dtypes import Array
from keepstep.manifest.patterns import PathPatterns, Patterns, may_lie_under, without_inner

# The saved path for `rename={path: None}`. No real path has a bare percent sign.
NOWHERE = "%"

Rename = Mapping[str, str | None] | Callable[[str], str | None]
Transform = Callable[[str, Array, str | None], Array]


@dataclass(frozen=True)
class Rules:
    """The arguments of `Checkpoint.restore` that affect matching, validated and compiled."""

    partial: bool = False
    rename: Rename | None = None
    transform: Transform | None = None
    cast: bool = False
    keep_live: PathPatterns = ()
    resize: PathPatterns = ()
    kept: Patterns = field(init=False)
    resizable: Patterns = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "kept", Patterns(self.keep_live, "keep_live"))
        object.__setattr__(self, "resizable", Patterns(self.resize, "resize"))
        if isinstance(self.rename, Mapping):
            pairs = [(k, NOWHERE if v is None else v) for k, v in self.rename.items()]
            if not all(isinstance(path, str) for pair in pairs for path in pair):
                raise TypeError("rename must map live paths to saved paths, both as strings.")
            prefixes = {live.strip("/"): saved.strip("/") for live, saved in pairs}
            object.__setattr__(self, "rename", prefixes or None)
        elif self.rename is not None and not callable(self.rename):
            raise TypeError("rename must be a mapping of path prefixes, or a function of a path.")
        if self.transform is not None and not callable(self.transform):
            raise TypeError("transform must be a function of (path, array, slot).")

    def leaves_alone(self, path: str) -> bool:
        """Whether `rename=` maps a live path to `None`, so that it is not to be restored."""
        if not isinstance(self.rename, Mapping):
            return False
        return NOWHERE in (self.whole_saved_path(path), self.whole_saved_path(without_inner(path)))

    def reach_below(self, path: str) -> bool:
        """Whether `keep_live=` or `rename=` could apply to something below a live path."""
        if callable(self.rename) or any(may_lie_under(text, path) for text in self.kept.texts):
            return True
        return any(live != path and paths.is_under(live, path) for live in self.rename or ())

    def whole_saved_path(self, path: str) -> str:
        """Return the saved path for a live path, applying `rename=` to its parents too."""
        above = path
        while (saved := self.saved_path(above)) is None:
            if not above:
                return path
            above = above.rpartition("/")[0]
        return saved if saved == NOWHERE else f"{saved}/{path[len(above) :].lstrip('/')}".strip("/")

    def saved_path(self, path: str) -> str | None:
        """Return what `rename=` maps this exact path to, or `None` if it does not rename it."""
        if self.rename is None:
            return None
        if isinstance(self.rename, Mapping):
            return self.rename.get(path)
        saved = self.rename(path) if path else None
        if saved is not None and not isinstance(saved, str):
            raise TypeError(f"rename gave {saved!r} for {path!r}. It must give a path or None.")
        return None if saved == path else saved
