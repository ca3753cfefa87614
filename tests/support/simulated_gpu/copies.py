"""Copies to and from a device. The host may touch its end of one only when it knows that the copy has finished."""

import torch

from .memory import CPU, GARBAGE, blocks_of, device_of, is_pinned, run_on, unwatched
from .state import gpu, place
from .streams import current_stream


def _bits(tensor):
    """A view that compares equal to itself even with NaNs."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.detach().view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _is_dense(tensor):
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def account_for_copy(source, target, non_blocking):
    """The values have just been copied."""
    origin, destination = device_of(source), device_of(target)
    if origin != CPU and destination != CPU:
        gpu.use("op")
        if origin != destination:
            current_stream(origin).wait_stream(current_stream(destination))
        run_on(origin, blocks_of(source), blocks_of(target))
        if origin != destination:
            current_stream(destination).wait_stream(current_stream(origin))
        return
    gpu.use("upload" if origin == CPU else "download")
    host = source if origin == CPU else target
    stream = run_on(destination if origin == CPU else origin, blocks_of(source), blocks_of(target))
    with unwatched():
        if _is_dense(host):
            gpu.uploaded += host.nbytes * (origin == CPU)
            gpu.downloaded += host.nbytes * (origin != CPU)
        if not host.numel():
            return
        if not non_blocking:
            stream.synchronize()
        elif not is_pinned(host):
            gpu.note_sync()  # The driver is free to wait here, and free not to.
        elif _is_dense(host):
            (_watch_upload if origin == CPU else _hold_back_download)(stream, _bits(host))


def _watch_upload(stream, source):
    sent, where = source.clone(), place()

    def check():
        with unwatched():
            if not is_pinned(source):
                gpu.faults.append(f"race: host memory is unlocked while the copy at {where} reads it")
            elif not torch.equal(source, sent):
                gpu.faults.append(f"race: host memory is written while the copy at {where} reads it")

    stream.when_finished(check)


def _hold_back_download(stream, target):
    values = target.clone()
    target.fill_(int.from_bytes(bytes([GARBAGE]) * target.element_size(), "little"))

    def arrive():
        with unwatched(), torch.inference_mode():
            target.copy_(values)

    stream.when_finished(arrive)
