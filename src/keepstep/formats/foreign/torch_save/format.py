"""The `Format` for `torch.save` files."""

import re
from collections.abc import Container

from keepstep.formats import table
from keepstep.formats.foreign import zips
from keepstep.formats.foreign.export_format import ExportFormat
from keepstep.formats.foreign.source_files import detected
from keepstep.formats.foreign.temp_files import TempFiles
from keepstep.formats.foreign.torch_save import reader, writer
from keepstep.formats.foreign.torch_save.arranging import Arrangement
from keepstep.formats.format import Detected, Probe
from keepstep.formats.write_plan import WriteJob
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body
from keepstep.runtime.errors import UnsupportedError

# A file from before PyTorch 1.6 starts with a pickled magic number.
_OLD_START = re.compile(
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19|L119547037146038801333356L",
    re.DOTALL,
)
_ANY_PICKLE = re.compile(rb"\x80[\x02-\x05][]}(c\x95]")


class TorchFormat(ExportFormat[object]):
    """A tree of plain containers, in which modules and optimizers are state dicts."""

    name, title = "torch", "torch.save"
    suffixes, other_suffixes = (".pt", ".pth", ".bin"), (".ckpt",)
    default_name = "pytorch_model.bin"

    def detect_file(self, probe: Probe) -> Detected | None:
        if not (_OLD_START.match(probe.start) or _is_torch_zip(zips.member_names(probe) or [])):
            return None
        return detected(self.name, probe.store, probe.file.path, [probe.file.path], reader.read)

    def explain_file(self, probe: Probe) -> None:
        if _ANY_PICKLE.match(probe.start):
            raise UnsupportedError(
                "it is a pickle that torch.save did not write. If you trust it, unpickle it "
                "yourself, and pass the result to keepstep.save"
            )

    def known_dtypes(self) -> Container[str]:
        return writer.DTYPES

    def arrange(self, body: Body) -> tuple[object, list[str]]:
        arranged = Arrangement(body)
        return arranged.tree, arranged.left_out

    def write(
        self, files: TempFiles, job: WriteJob, body: Body, arranged: object, payloads: list[Payload]
    ) -> None:
        writer.write(files, job.path, arranged, body.arrays, payloads, job.progress)


FORMAT = TorchFormat()


def _is_torch_zip(members: list[str]) -> bool:
    """Recognize `torch.save`'s archive. A zipped checkpoint folder may also have a `data.pkl`."""
    has_pickle = any(member.endswith("/data.pkl") for member in members)
    has_version = any(member.endswith("/version") for member in members)
    return has_pickle and (has_version or not any(map(table.suffix_pattern().search, members)))
