"""Copies between the host and CUDA devices that stay off the streams that compute."""

from collections.abc import Iterable

import torch

from weft_orbax.dcp import tensors


class SideStreams:
    """A stream for each CUDA device among `involved`. Without any, copies happen at once.

    Each stream starts behind the work that the calling thread has queued on its device.
    """

    def __init__(self, involved: Iterable[torch.Tensor]) -> None:
        devices = {tensor.device for tensor in involved if tensor.is_cuda}
        self._streams = {device: torch.cuda.Stream(device) for device in devices}
        for device, stream in self._streams.items():
            stream.wait_stream(torch.cuda.current_stream(device))
        self.on_cuda = bool(devices)

    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.cuda.Event]:
        """Queues each (target, source) copy, and gives the events that mark their end."""
        queues: dict[torch.device, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for target, source in pairs:
            queues.setdefault((target if target.is_cuda else source).device, []).append(
                (target, source)
            )
        for device, stream in self._streams.items():
            with torch.cuda.stream(stream):
                for target, source in queues.pop(device, []):
                    tensors.copy(target, source, non_blocking=True)
        for queue in queues.values():
            for target, source in queue:
                tensors.copy(target, source)
        return [stream.record_event() for stream in self._streams.values()]

    def synchronize(self) -> None:
        for stream in self._streams.values():
            stream.synchronize()
