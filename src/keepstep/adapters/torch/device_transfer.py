"""Copies between the host and any device of `torch.accelerator`, on one side stream."""

import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

import torch

from keepstep.adapters.torch import bits, device_hashes, devices
from keepstep.manifest import boxes
from keepstep.manifest.bus import LENT_BYTES, Bus, Piece, Samples
from keepstep.manifest.schema import Box
from keepstep.runtime.warnings import warn

# So many buffers at a time keep the disk and the bus busy, and bound the pinned memory.
_LENT_AT_ONCE = 4
# A copy of fewer bytes costs more to begin than to make, so such neighbours go together.
_SMALL = 256 << 10


class TorchBus(Bus):
    """See `Bus`.

    Attributes:
        untold: What to warn of, once that cannot cost a save or a restore.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.Stream(device)
        self._lending = threading.BoundedSemaphore(_LENT_AT_ONCE)
        self._spare: list[memoryview] = []
        self._has_failed_to_pin = False
        self.untold = ""

    def follow(self) -> None:
        """Have later copies come after the work that this thread has queued on the device."""
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))

    def allocate(self, size: int) -> memoryview:
        try:
            with (
                self._on_stream()
            ):  # Pinning starts the current device, so that has to be this one.
                pinned = torch.empty(size, dtype=torch.uint8, device=devices.CPU, pin_memory=True)
            return pinned.numpy().data
        except RuntimeError as error:
            if not self._has_failed_to_pin:
                self._has_failed_to_pin = True
                self.untold = (
                    f"Host memory could not be pinned for {self._device} ({error}). Saves and "
                    "restores go on with ordinary memory, which is as safe, and slower. Raise the "
                    "limit on locked memory (ulimit -l), or pin less elsewhere."
                )
        # On a page, as pinned memory is, so that it goes to the disk without another copy.
        plain = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8, device=devices.CPU)
        return plain[-plain.data_ptr() % mmap.PAGESIZE :][:size].numpy().data

    @contextmanager
    def lend(self) -> Iterator[memoryview]:
        with self._lending:
            try:
                memory = self._spare.pop()
            except IndexError:
                memory = self.allocate(LENT_BYTES)
            try:
                yield memory
            finally:
                self.wait()
                self._spare.append(memory)

    def download(self, pieces: Sequence[Piece], into: memoryview) -> None:
        host, at = torch.frombuffer(into, dtype=torch.uint8), 0
        with self._on_stream():
            for is_small, group in groupby(pieces, _is_small):
                for part in _gathered(list(group)) if is_small else group:
                    data = part if isinstance(part, torch.Tensor) else _bytes_of(part)
                    host[at : at + len(data)].copy_(data, non_blocking=True)
                    at += len(data)

    def download_box(self, tensor: torch.Tensor, box: Box, into: memoryview) -> None:
        """Begin to copy one box of a tensor to the host."""
        self.download([Piece(tensor, box)], into)

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Begin to copy a host tensor into one on the device."""
        with self._on_stream():
            bits.copy(target, source, non_blocking=True)

    def download_samples(self, arrays: Sequence[tuple[Any, Samples]], into: memoryview) -> bool:
        with self._on_stream(), suppress(torch.OutOfMemoryError):
            rows = [
                bits.flat_bytes(tensor).as_strided((stretches, width), (stride, 1))
                for tensor, (stretches, stride, width) in arrays
            ]
            host = torch.frombuffer(into, dtype=torch.uint8)
            host.copy_(torch.cat(rows).view(-1), non_blocking=True)
            return True
        return False

    def wait(self) -> None:
        self._stream.record_event().synchronize()

    def fingerprints(self, pieces: Sequence[Piece]) -> list[str] | None:
        try:
            with self._on_stream():
                return device_hashes.of(map(_bytes_of, pieces), self._device)
        except torch.OutOfMemoryError:
            return None

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        # Not `with self._stream`: that keeps what to go back to on the stream, which our threads
        # share, and PyTorch 2.6 lacks it.
        index = torch.accelerator.current_device_index()
        earlier = torch.accelerator.current_stream(self._device)
        torch.accelerator.set_stream(self._stream)  # Which selects its device too.
        try:
            yield
        finally:
            torch.accelerator.set_stream(earlier)
            torch.accelerator.set_device_index(index)


def _is_small(piece: Any) -> bool:
    return bool(piece.array.nbytes < _SMALL)


def _bytes_of(piece: Any) -> torch.Tensor:
    tensor, box = piece
    return bits.flat_bytes(tensor if box.shape == tensor.shape else tensor[boxes.slices(box)])


def _gathered(pieces: list[Piece]) -> Sequence[torch.Tensor | Piece]:
    """Small pieces as one tensor, or as they are if the device has no room for that."""
    try:
        return [torch.cat(list(map(_bytes_of, pieces)))] if len(pieces) > 1 else pieces
    except torch.OutOfMemoryError:
        return pieces


_buses: dict[torch.device, TorchBus | None] = {devices.CPU: None}


def of(device: torch.device) -> TorchBus | None:
    """A device's bus. The CPU has none, and nor has a device without streams."""
    if device not in _buses:
        is_accelerator = device.type == devices.accelerator_kind()
        _buses.setdefault(device, TorchBus(device) if is_accelerator else None)
    return _buses[device]


def tell() -> None:
    """Warn of memory that could not be pinned."""
    for bus in list(_buses.values()):
        if bus is not None and bus.untold:
            message, bus.untold = bus.untold, ""
            warn("memory-not-pinned", message)
