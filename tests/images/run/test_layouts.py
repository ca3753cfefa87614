"""`dtype=` and `memory_format=` for every shape of tensor that can be recorded, on each back end."""

import pytest
import torch
from helpers import Bound, Pictures, epochs_of
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from prefetch import CudaPrefetcher


def planes(images):
    """Grey images that were recorded one by one, as the channels of others."""
    return torch.stack([v2.functional.rgb_to_grayscale(image) for image in images]).view(2, 3, 21, 34)


def padded(images):
    batch = images[0].new_zeros(len(images), 3, 30, 40)
    for image, place in zip(images, batch):
        place[:, :21, :34].copy_(image)
    return batch


# What a collate function makes of six images of 3 x 21 x 34, and whether the options are for it.
SHAPES = {
    "stack": (torch.stack, True),
    "one image": (lambda images: images[0][None], True),
    "grey": (lambda images: v2.functional.rgb_to_grayscale(torch.stack(images)), True),
    "planes": (planes, True),
    "marked": (lambda images: tv_tensors.Image(torch.stack(images)), True),
    "channels last": (lambda images: torch.stack(images).to(memory_format=torch.channels_last), True),
    "with a real one": (lambda images: torch.stack([*images, images[0].new_ones(3, 21, 34)]), True),
    "padded": (padded, True),
    "mixed": (lambda images: v2.CutMix(num_classes=6)(torch.stack(images), torch.arange(6))[0], True),
    "erased": (lambda images: v2.RandomErasing(1, value=1)(torch.stack(images)), True),
    "unstacked": (lambda images: images[0], False),
    "clips": (lambda images: torch.stack(images).view(2, 3, 3, 21, 34), False),
    "six planes": (lambda images: planes(images).view(1, 6, 21, 34), False),
}
OF_GREY = ("grey", "planes", "six planes")
ENDINGS = {
    "uint8": lambda image: image,
    "float32": lambda image: image / 255,
    "float64": lambda image: image.double() / 255,
}
STYLES = [(torch.float16, torch.channels_last), (None, torch.channels_last), (torch.bfloat16, torch.contiguous_format)]


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_options_give_what_torch_would_make_of_the_stock_batch(shape, ending, device):
    collate, is_restyled = SHAPES[shape]
    recipe = v2.Compose([v2.RandomResizedCrop((21, 34)), v2.PILToTensor()])
    dataset = Pictures(recipe, [(40, 50)], repeat=6)
    loader = DataLoader(dataset, 6, collate_fn=lambda samples: collate([ENDINGS[ending](x) for x, _ in samples]))
    ((stock,),) = epochs_of(loader)
    for dtype, layout in STYLES:
        with CudaPrefetcher(loader, device, offload=True, dtype=dtype, memory_format=layout) as prefetcher:
            ((got,),) = epochs_of(prefetcher)
        want = stock.to(dtype=dtype).contiguous(memory_format=layout) if is_restyled else stock
        assert (type(got), got.dtype) == (type(stock), want.dtype)
        assert not Bound(in_floats=ending != "uint8" and shape in OF_GREY).problem(got, want)
        assert not is_restyled or got.is_contiguous(memory_format=layout)


def test_a_tensor_that_already_has_the_dtype_is_not_taken_for_a_second_view(device):
    def collate(samples):
        return torch.stack([image for image, _ in samples]), torch.ones(2, 3, 4, 4, dtype=torch.float16)

    loader = DataLoader(Pictures(v2.Compose([v2.Resize((8, 8)), v2.ToTensor()])), 8, collate_fn=collate)
    ((images, other),) = CudaPrefetcher(
        loader, device, offload=True, dtype=torch.half, memory_format=torch.channels_last
    )
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert other.is_contiguous()


def test_float64_is_narrowed_by_way_of_float32_as_in_torch(device):
    just_over_a_tie = 1 + 2**-11 + 2**-30
    recipe = v2.Compose([v2.Resize((8, 8)), v2.PILToTensor(), lambda image: image.double() * 0 + just_over_a_tie])
    loader = DataLoader(Pictures(recipe), 8)
    ((got, _),), ((want, _),) = CudaPrefetcher(loader, device, offload=True, dtype=torch.half), loader
    assert torch.equal(got.cpu(), want.half())
