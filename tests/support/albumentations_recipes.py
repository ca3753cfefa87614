"""albumentations transforms that move, and a dataset that passes every kind of target through them."""

import warnings

import albumentations as A
import cv2
import numpy as np
from helpers import picture
from torch.utils.data import Dataset

BORDERS = [cv2.BORDER_CONSTANT, cv2.BORDER_REPLICATE, cv2.BORDER_REFLECT, cv2.BORDER_WRAP, cv2.BORDER_REFLECT_101]

# These give OpenCV's very pixels. Each takes an image of any size.
EXACT = {
    "hflip": lambda: A.HorizontalFlip(p=0.7),
    "vflip": lambda: A.VerticalFlip(p=0.7),
    "transpose": lambda: A.Transpose(p=0.7),
    "rotate90": lambda: A.RandomRotate90(p=1),
    "d4": lambda: A.D4(),
    "symmetry": lambda: A.SquareSymmetry(),
    "resize": lambda: A.Resize(24, 45),
    "enlarge": lambda: A.Resize(71, 80),
    "nearest": lambda: A.Resize(29, 77, cv2.INTER_NEAREST),
    "longest": lambda: A.LongestMaxSize([30, 50]),
    "smallest": lambda: A.SmallestMaxSize(36),
    "scale": lambda: A.RandomScale(0.3, p=1),
    "resized-crop": lambda: A.RandomResizedCrop((20, 34)),
    "crop": lambda: A.RandomCrop(40, 30, pad_if_needed=True, pad_position="random", fill=(1, 2, 3), fill_mask=255),
    "center-crop": lambda: A.CenterCrop(25, 50, pad_if_needed=True, border_mode=cv2.BORDER_REFLECT),
    "fixed-crop": lambda: A.Crop(2, 3, 40, 25, pad_if_needed=True),
    "borders": lambda: A.RandomCropFromBorders(0.2, 0.2, 0.2, 0.2),
    "crop-and-pad": lambda: A.CropAndPad(px=(-4, 6), fill=9, fill_mask=7),
    "box-safe": lambda: A.BBoxSafeRandomCrop(),
    "box-safe-sized": lambda: A.RandomSizedBBoxSafeCrop(30, 33),
    "pad": lambda: A.Pad((1, 2, 3, 4), fill=200, fill_mask=9),
    **{f"pad-{mode}": lambda mode=mode: A.PadIfNeeded(60, 75, border_mode=mode, position="random") for mode in BORDERS},
    "pad-far": lambda: A.PadIfNeeded(130, 40, border_mode=cv2.BORDER_REFLECT_101, position="top_left"),
    "contrast": lambda: A.RandomBrightnessContrast(0.4, 0.4, p=0.8),
    "gamma": lambda: A.RandomGamma(p=1),
    "invert": lambda: A.InvertImg(p=1),
    "solarize": lambda: A.Solarize(p=1),
    "hsv": lambda: A.HueSaturationValue(60, 80, 60, p=1),
    "dropout": lambda: A.CoarseDropout((1, 5), fill=(9, 8, 7), fill_mask=250, p=1),
    "erasing": lambda: A.Erasing(p=1),
    "grid": lambda: A.GridDropout(holes_number_xy=(2, 2), fill=77, p=1),
    "stripes": lambda: A.XYMasking((1, 2), (1, 2), (2, 4), (2, 4), p=1),
}
# Within a level.
CLOSE = {
    "cubic": lambda: A.Resize(50, 31, cv2.INTER_CUBIC),
    "blur": lambda: A.GaussianBlur((3, 3), p=1),
    **{f"rotate-{mode}": lambda mode=mode: A.Rotate(border_mode=mode, fill=30, fill_mask=255, p=1) for mode in BORDERS},
    "rotate-cropped": lambda: A.Rotate(25, crop_border=True, p=1),
    "rotate-cubic": lambda: A.Rotate(interpolation=cv2.INTER_CUBIC, fill=(200, 0, 50), p=1),
    "affine": lambda: A.Affine((0.6, 1.5), (-0.2, 0.2), rotate=(-40, 40), shear=(-15, 15), p=1),
    "affine-fitted": lambda: A.Affine(rotate=(-40, 40), fit_output=True, p=1),
    "shift-scale-rotate": lambda: A.ShiftScaleRotate(border_mode=cv2.BORDER_REFLECT_101, p=1),
    "safe-rotate": lambda: A.SafeRotate(p=1),
}


def compose(*steps, seed=0, **options):
    """`steps` are transforms, or functions that make them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return A.Compose(
            [step if isinstance(step, (A.BasicTransform, A.BaseCompose)) else step() for step in steps],
            bbox_params=A.BboxParams("pascal_voc", ["labels"]),
            keypoint_params=A.KeypointParams("xy"),
            additional_targets={"second": "image", "edges": "mask"},
            seed=seed,
            **options,
        )


def label_map(height, width, seed):
    coarse = np.random.default_rng(seed).choice(np.array([0, 3, 40, 101], np.uint8), (height // 4 + 1, width // 4 + 1))
    return coarse.repeat(4, 0).repeat(4, 1)[:height, :width]


class Scenes(Dataset):
    def __init__(self, transform, sizes=((37, 52), (64, 41), (48, 48), (33, 70)), mode="RGB", extra=None):
        self.transform, self.sizes, self.extra = transform, sizes, extra
        self.images = [np.array(picture(*size, seed, mode)) for seed, size in enumerate(sizes)]

    def __len__(self):
        return len(self.sizes)

    def inputs(self, index):
        height, width = self.sizes[index]
        mask = label_map(height, width, index)
        return {
            "image": self.images[index].copy(),
            "mask": mask,
            "bboxes": [[3, 4, width - 9, height - 6], [10, 12, 24, 26]],
            "labels": [5, 6],
            "keypoints": [[8, 9], [width / 2, height / 2]],
            **(self.extra(mask, index) if self.extra else {}),
        }

    def __getitem__(self, index):
        return self.transform(**self.inputs(index))
