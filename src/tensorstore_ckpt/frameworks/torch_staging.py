"""The bus to a CUDA device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ..arrays.staging import Bus, DeviceArray, Parcel
from ..format.dtypes import NDArray

# It bounds what an operation takes of the device's memory, at 8 bytes or a few more for each.
_ELEMENTS_AT_ONCE = 4 << 20


class CudaBus(Bus):
    def __init__(self, device: Any) -> None:
        super().__init__()
        self.device = device
        self._stream: Any = None

    def pinned(self, nbytes: int) -> NDArray:
        with torch.cuda.device(self.device):  # A new thread's own device is the first, which this rank may not have.
            values: NDArray = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return values

    def mark(self) -> Any:
        """An event after all that the caller's stream has been given so far."""
        self._stream = self._stream or torch.cuda.Stream(self.device)
        return torch.cuda.current_stream(self.device).record_event()

    @contextlib.contextmanager
    def side_stream(self, marks: Iterable[Any]) -> Iterator[None]:
        """Work in the block comes after `marks`, and is done when the block ends."""
        stream = self._stream
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            for mark in marks:
                stream.wait_event(mark)
            try:
                yield
            finally:
                stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def enqueue(self, target: Any, source: Any) -> None:
        target.copy_(source, non_blocking=True)

    def copy(self, host: NDArray, parcels: Sequence[Parcel], offsets: Sequence[int], to_device: bool) -> None:
        # In inference mode both kinds of tensor can be written, and nothing is recorded for autograd.
        with torch.inference_mode(), self.side_stream({parcel.array.ready for parcel in parcels}):
            boxes, outside = [array.tensor[box] for array, box, _ in parcels], torch.from_numpy(host)
            # Several boxes cross as one block, which is packed or unpacked on the device if that has room.
            block = outside
            if len(boxes) > 1:
                with contextlib.suppress(torch.OutOfMemoryError):
                    block = torch.empty_like(outside, device=self.device)
            copies = [
                (block[offset : offset + box.nbytes].view(box.dtype).view(box.shape), box)
                for box, offset in zip(boxes, offsets, strict=True)
            ]
            copies += [] if block is outside else [(outside, block)]
            for outer, inner in reversed(copies) if to_device else copies:
                self.enqueue(*((inner, outer) if to_device else (outer, inner)))

    def add(self, array: DeviceArray, positions: NDArray, steps: NDArray) -> None:
        tensor = array.tensor
        with torch.inference_mode(), self.side_stream([array.ready]):
            for start in range(0, len(positions), _ELEMENTS_AT_ONCE):
                span = slice(start, start + _ELEMENTS_AT_ONCE)
                at = torch.from_numpy(positions[span]).to(self.device)
                moves = torch.from_numpy(steps[span].view(f"<i{steps.itemsize}")).to(self.device)
                if tensor.is_contiguous():
                    tensor.view(-1)[at] += moves
                else:
                    tensor[torch.unravel_index(at, tensor.shape)] += moves

    def checksum(self, array: DeviceArray) -> int:
        with torch.inference_mode(), self.side_stream([array.ready]):
            tensor = torch.atleast_2d(array.tensor)
            blocks = tensor.split(max(1, _ELEMENTS_AT_ONCE * len(tensor) // max(1, tensor.numel())))
            rows = torch.cat([block.sum(-1, dtype=torch.int64).reshape(-1) for block in blocks])
            return int((rows * torch.arange(1, 2 * len(rows) + 1, 2, device=rows.device)).sum())


_buses: dict[Any, CudaBus] = {}


def bus_to(device: Any) -> CudaBus | None:
    """None for the CPU, and for devices whose tensors are copied whole on the caller's thread."""
    if device is None or device.type != "cuda":
        return None
    return _buses.get(device) or _buses.setdefault(device, CudaBus(device))
