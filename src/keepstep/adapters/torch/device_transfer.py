"""Copies between the host and any device of `torch.accelerator`, on one side stream per device."""

import mmap
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

import torch

from keepstep.adapters.torch import bits, device_hashes, devices, private
from keepstep.manifest import boxes
from keepstep.manifest.device_transfer import LENT_BYTES, DeviceBox, DeviceTransfer
from keepstep.manifest.sampling import Samples
from keepstep.manifest.schema import Box
from keepstep.runtime.warnings import warn

# This many buffers at a time keep the disk and the device busy, and limit the pinned memory.
_LENT_AT_ONCE = 4
# Below this size, launching a copy costs more than the copy, so neighbours are concatenated.
_SMALL = 256 << 10


class TorchTransfer(DeviceTransfer):
    """Moves tensors between the host and one device. The base class documents the methods.

    Attributes:
        deferred_warning: The text of a warning to issue once it can no longer interrupt a save or a
            restore. It is empty if there is none.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.Stream(device)
        self._lending = threading.BoundedSemaphore(_LENT_AT_ONCE)
        self._free_buffers: list[memoryview] = []
        self._has_failed_to_pin = False
        self.deferred_warning = ""

    def wait_for_current_stream(self) -> None:
        """Make later copies wait for the work that this thread has queued on the device."""
        self._stream.wait_stream(torch.accelerator.current_stream(self._device))

    def allocate(self, size: int) -> memoryview:
        try:
            # Pinning initializes the current device, so that has to be this device.
            with self._on_stream():
                pinned = torch.empty(size, dtype=torch.uint8, device=devices.CPU, pin_memory=True)
            return pinned.numpy().data
        except RuntimeError as error:
            if not self._has_failed_to_pin:
                self._has_failed_to_pin = True
                self.deferred_warning = (
                    f"Host memory could not be pinned for {self._device} ({error}). Saves and "
                    "restores continue with ordinary memory, which is safe but slower. Raise the "
                    "limit on locked memory (ulimit -l), or pin less elsewhere."
                )
        # Like pinned memory, this is page-aligned, so that it is written to disk without a copy.
        plain = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8, device=devices.CPU)
        return plain[-plain.data_ptr() % mmap.PAGESIZE :][:size].numpy().data

    def release_unused(self) -> None:
        # The call crashes on a backend that has registered no cache for host memory.
        if self._device.type == "cuda":
            private.empty_pinned_memory_cache()

    @contextmanager
    def lend(self) -> Iterator[memoryview]:
        with self._lending:
            try:
                memory = self._free_buffers.pop()
            except IndexError:
                memory = self.allocate(LENT_BYTES)
            try:
                yield memory
            finally:
                self.wait()
                self._free_buffers.append(memory)

    def download(self, pieces: Sequence[DeviceBox], into: memoryview) -> None:
        host, at = torch.frombuffer(into, dtype=torch.uint8), 0
        with self._on_stream():
            for is_small, group in groupby(pieces, _is_small):
                for part in _concatenated(list(group)) if is_small else group:
                    data = part if isinstance(part, torch.Tensor) else _bytes_of(part)
                    host[at : at + len(data)].copy_(data, non_blocking=True)
                    at += len(data)

    def download_box(self, tensor: torch.Tensor, box: Box, into: memoryview) -> None:
        """Start copying one slice of a tensor into the host buffer `into`."""
        self.download([DeviceBox(tensor, box)], into)

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Start copying a host tensor into a tensor on the device."""
        with self._on_stream():
            bits.copy(target, source, non_blocking=True)

    def download_samples(self, arrays: Sequence[tuple[Any, Samples]], into: memoryview) -> bool:
        with self._on_stream(), suppress(torch.OutOfMemoryError):
            host = torch.frombuffer(into, dtype=torch.uint8)
            host.copy_(bits.sampled_bytes(arrays), non_blocking=True)
            return True
        return False

    def wait(self) -> None:
        self._stream.record_event().synchronize()

    def fingerprints(self, pieces: Sequence[DeviceBox]) -> list[str] | None:
        try:
            with self._on_stream():
                return device_hashes.of(map(_bytes_of, pieces), self._device)
        except torch.OutOfMemoryError:
            return None

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        # `with self._stream` cannot be used. It stores the previous stream on the stream object,
        # which our threads share, and PyTorch 2.6 does not support it.
        index = torch.accelerator.current_device_index()
        earlier = torch.accelerator.current_stream(self._device)
        torch.accelerator.set_stream(self._stream)  # This also selects the stream's device.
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


def _concatenated(pieces: list[DeviceBox]) -> Sequence[torch.Tensor | DeviceBox]:
    """Concatenate the bytes of small slices into one tensor, to copy them in one call.

    Return the slices unchanged if there is only one, or if the device is out of memory.
    """
    try:
        return [torch.cat(list(map(_bytes_of, pieces)))] if len(pieces) > 1 else pieces
    except torch.OutOfMemoryError:
        return pieces


_transfers: dict[torch.device, TorchTransfer | None] = {devices.CPU: None}


def of(device: torch.device) -> TorchTransfer | None:
    """Return a device's transfer object, or `None` for the CPU and for devices without streams."""
    if device not in _transfers:
        is_accelerator = device.type == devices.accelerator_kind()
        _transfers.setdefault(device, TorchTransfer(device) if is_accelerator else None)
    return _transfers[device]


def issue_deferred_warnings() -> None:
    """Warn about each device for which host memory could not be pinned.

    This is called after a save or a restore, when a warning can no longer interrupt it.
    """
    for transfer in list(_transfers.values()):
        if transfer is not None and transfer.deferred_warning:
            message, transfer.deferred_warning = transfer.deferred_warning, ""
            warn("memory-not-pinned", message)
