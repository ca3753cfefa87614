"""`decode="gpu"`: JPEGs decoded by nvImageCodec, on the GPU's JPEG engines where it has them.

The engines ignore stream order. They therefore write only to two buffers of our own, in turn, and
only after the kernels that last read that buffer have finished.
"""

from __future__ import annotations

import importlib
import importlib.util
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..augment.source import Encoded
from .stream import NoStream

# Smooth chroma upsampling would halve the engines' rate.
OPTIONS = ":fancy_upsampling=0"


def require_codec() -> None:
    install = 'pip install "cuda-prefetch[gpu-decode]"'
    if not importlib.util.find_spec("nvidia") or not importlib.util.find_spec("nvidia.nvimgcodec"):
        raise ImportError(f'decode="gpu" needs nvImageCodec: {install}')
    if not importlib.util.find_spec("prefetch._jpeg"):
        raise ImportError(f'decode="gpu" checks files with libjpeg-turbo: install libjpeg-dev, then {install} again')


class _Target:
    """Costs a tenth of what a tensor view does to make and to wrap."""

    def __init__(self, address: int, height: int, width: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (height, width, 3),
            "strides": (3 * width, 3, 1),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class GpuDecoder:
    def __init__(self, device: torch.device, stream: NoStream) -> None:
        self._codec = codec = importlib.import_module("nvidia.nvimgcodec")
        kinds = (codec.BackendKind.HW_GPU_ONLY, codec.BackendKind.GPU_ONLY, codec.BackendKind.HYBRID_CPU_GPU)
        self._decoder = codec.Decoder(device.index, 1, [codec.Backend(kind) for kind in kinds], OPTIONS)
        self._settings = codec.DecodeParams(apply_exif_orientation=False)
        self._device, self._stream = device, stream
        self._buffers = [torch.empty(0, dtype=torch.uint8, device=device) for _ in range(2)]
        self._readers: list[Any] = [None, None]  # The event after each buffer's last use.
        self._in_use: list[Any] = [None, None]  # What the codec may still be reading.
        self._turn = 0

    def decode(self, files: Sequence[Encoded], host: np.ndarray) -> torch.Tensor:
        """On the side stream. Call finished_reading() once the kernels are queued."""
        codec, stream, turn = self._codec, self._stream, 1 - self._turn
        self._turn = turn
        if self._readers[turn] is not None:
            self._readers[turn].synchronize()
        size = max(file.target + 3 * file.height * file.width for file in files)
        if size > len(self._buffers[turn]):
            self._buffers[turn] = torch.empty(size + size // 4, dtype=torch.uint8, device=self._device)
            stream.mark().synchronize()  # The allocator may have given memory that queued work still reads.
        buffer, handle = self._buffers[turn], torch.cuda.current_stream(self._device).cuda_stream
        address = buffer.data_ptr()
        sources = [codec.CodeStream(host[file.offset : file.offset + file.size]) for file in files]
        targets = codec.as_images([_Target(address + f.target, f.height, f.width) for f in files], cuda_stream=handle)
        images = self._decoder.decode(sources, images=targets, params=self._settings, cuda_stream=handle)
        self._in_use[turn] = (sources, images)
        for file, image in zip(files, images):
            if image is None:  # The codec refused it.
                pixels = np.array(Image.open(io.BytesIO(host[file.offset :][: file.size].data)).convert("RGB"))
                buffer[file.target : file.target + pixels.size].copy_(torch.from_numpy(pixels).flatten())
        return buffer

    def finished_reading(self) -> None:
        self._readers[self._turn] = self._stream.mark()
