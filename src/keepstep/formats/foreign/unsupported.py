"""Formats that keepstep knows by sight and cannot read. Each gets an error with a way forward."""

from keepstep.errors import UnsupportedError
from keepstep.formats import diagnose
from keepstep.formats.foreign import zips
from keepstep.formats.format import Format, Probe
from keepstep.storage.store import Store

_DCP = (
    "torch.distributed.checkpoint, whose index is a pickle. Turn it into one file with: "
    "python -m torch.distributed.checkpoint.format_utils dcp_to_torch SOURCE FILE"
)
_ORBAX = "Orbax. Restore it with Orbax once, and pass the tree to keepstep.save"
_KERAS = "Keras's own format. Load it with Keras once, and save the model with keepstep"

_BY_FILE_NAME = {".metadata": _DCP, "_CHECKPOINT_METADATA": _ORBAX, "manifest.ocdbt": _ORBAX}


class UnsupportedFormats(Format):
    """Those of Orbax, Keras and `torch.distributed.checkpoint`."""

    def explain_file(self, probe: Probe) -> None:
        if "model.weights.h5" in (zips.member_names(probe) or []):
            raise UnsupportedError(f"it is in {_KERAS}")
        if probe.start.startswith(b"\x89HDF"):
            raise UnsupportedError(f"it is an HDF5 file, as in {_KERAS}")

    def explain_folder(self, store: Store, folder: str, names: list[str]) -> None:
        for name, what in _BY_FILE_NAME.items():
            if name in names:
                raise diagnose.unreadable(folder, f"it is from {what}")


FORMAT = UnsupportedFormats()
