"""Copies between the host and a GPU that do not wait for the GPU's queued work."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def is_asynchronous(device: torch.device) -> bool:
    """Return whether the host continues while `device` runs its operations."""
    return device.type == "cuda"


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` on `device`. A copy from unpinned memory would wait for the GPU."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """Queue a copy of `tensor` to the host, and return a function that waits for only that copy."""
    if not tensor.is_cuda:
        return tensor.cpu
    host_tensor = tensor.to("cpu", non_blocking=True)
    event = torch.cuda.current_stream(tensor.device).record_event()

    def wait_for_copy() -> Tensor:
        event.synchronize()
        return host_tensor

    return wait_for_copy


def iter_overlapped[Result](
    batches: Iterable[Callable[[], Result]], device: torch.device
) -> Iterator[Result]:
    """Yield the result of each batch. On a GPU, the next batch runs while the caller uses it.

    Args:
        batches: a lazy iterable. Advancing it queues a batch, and calling the item waits for it.
        device: where the batches run.
    """
    pending: list[Callable[[], Result]] = []
    for wait in batches:
        pending.append(wait)
        if len(pending) > is_asynchronous(device):
            yield pending.pop(0)()
    yield from (wait() for wait in pending)
