"""The ways in which people's datasets find their files. Each takes the folder that write() has filled."""

import dataclasses
import os
import random
import zlib
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import picture
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset, random_split
from torchvision import datasets, transforms
from torchvision.io import read_image

TOWNS = ("aachen", "bad_ems", "ulm")
TO_TENSOR = transforms.PILToTensor()


def _ids(count):
    return [(TOWNS[3 * number // count], 1000 + 37 * number) for number in range(count)]


def write(root, count):
    for number, (town, key) in enumerate(_ids(count)):
        image = picture(12, 16, number)
        for name in (
            *(f"images/{town}/{town}_{key}_left.jpg", f"masks/{town}/{town}_{key}_fine_ids.png"),
            *(f"flat/{key:012}.jpg", f"flat_masks/{key:012}.png", f"numbered/image_{number + 1:05}.jpg"),
            f"hashed/{zlib.crc32(b'%d' % key):x}.jpg",
        ):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(root / name)
        np.save(root / "flat_masks" / f"{key:012}.npy", np.array(image))
    return root


def by_pillow(path):
    return TO_TENSOR(Image.open(path).convert("RGB"))


def by_opencv(path):
    return cv2.imread(path)


class Own(Dataset):
    """`paths` takes the dataset and the index."""

    def __init__(self, root, paths, read=by_pillow, **fields):
        self.root, self.paths, self.read, self.calls = root, paths, read, 0
        self.size = fields.pop("size", None) or len(os.listdir(Path(root, "flat")))
        self.labels = [number % 7 for number in range(self.size)]
        vars(self).update(fields)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.calls += 1
        return [self.read(path) for path in self.paths(self, index)]


class Wrapper(Dataset):
    def __init__(self, inner, order=None):
        self.inner, self.order = inner, order

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index if self.order is None else self.order[index]]


@dataclasses.dataclass(slots=True)
class Record:
    label: int
    file: Path


def _names(root):
    return sorted(os.listdir(root / "flat"))


def _keys(root):
    return [int(name[:-4]) for name in _names(root)]


def _frame(root):
    """Shuffled, so that its labels are not its positions."""
    names = _names(root)
    return pd.DataFrame({"label": 1, "name": names, "id": _keys(root), "weight": 0.5}).sample(frac=1, random_state=0)


def _folder(root):
    return datasets.ImageFolder(root / "images", TO_TENSOR)


def _listed(root, **settings):
    return Own(
        str(root), lambda self, i: [os.path.join(self.root, "flat", self.names[i])], names=_names(root), **settings
    )


def _town(root, town, masks=False):
    folder, names = root / "images" / town, sorted(os.listdir(root / "images" / town))
    if masks:
        names = [name.removesuffix("_left.jpg") for name in names]
        return Own(root, lambda s, i: [f"{root}/masks/{town}/{s.names[i]}_fine_ids.png"], names=names, size=len(names))
    return Own(root, lambda self, i: [self.folder / self.names[i]], folder=folder, names=names, size=len(names))


def _with_mask(self, index):
    path = self.files[index]
    return [path, path.replace("/images/", "/masks/").replace("_left.jpg", "_fine_ids.png")]


def _arrow(root):
    pa = pytest.importorskip("pyarrow")
    table = pa.table({"image": [{"bytes": None, "path": str(root / "flat" / name)} for name in _names(root)]})
    return Own(root, lambda self, i: [self.table["image"][i].as_py()["path"]], table=table)


# Their first epoch can be guessed.
KNOWN = {
    "ImageFolder": _folder,
    "list": _listed,
    "cv2.imread": lambda root: _listed(root, read=by_opencv),
    "read_image": lambda root: _listed(root, read=read_image),
    "np.load": lambda root: Own(root, lambda s, i: [f"{root}/flat_masks/{s.ids[i]:012}.npy"], np.load, ids=_keys(root)),
    "array": lambda root: Own(root, lambda s, i: [root / "flat" / s.names[i]], names=np.array(_names(root))),
    "tensor of ids": lambda root: Own(
        root, lambda s, i: [root / f"flat/{int(s.ids[i]):012}.jpg"], ids=torch.tensor(_keys(root))
    ),
    "index": lambda root: Own(root, lambda self, i: [root / f"numbered/image_{i + 1:05}.jpg"]),
    "dict by index": lambda root: Own(root, lambda s, i: [root / "flat" / s.at[i]], at=dict(enumerate(_names(root)))),
    "dict of columns": lambda root: Own(
        root, lambda s, i: [root / "flat" / s.table["name"][i]], table={"label": [], "name": _names(root)}
    ),
    "list of dicts": lambda root: Own(
        root, lambda s, i: [root / "flat" / s.rows[i]["file"]], rows=[{"y": 1, "file": name} for name in _names(root)]
    ),
    "dict by id, as COCO": lambda root: Own(
        root,
        lambda self, i: [root / "flat" / self.coco["imgs"][self.ids[i]]["file_name"]],
        ids=[f"key{number}" for number in range(len(_names(root)))][::-1],
        coco={"imgs": {f"key{number}": {"file_name": name} for number, name in enumerate(_names(root))}},
    ),
    "records": lambda root: Own(
        root, lambda self, i: [self.rows[i].file], rows=[Record(0, root / "flat" / name) for name in _names(root)]
    ),
    "DataFrame": lambda root: Own(root, lambda s, i: [root / "flat" / s.frame.iloc[i, 1]], frame=_frame(root)),
    "DataFrame of ids": lambda root: Own(
        root, lambda s, i: [root / f"flat/{s.frame['id'].iloc[i]:012}.jpg"], frame=_frame(root).drop(columns="name")
    ),
    "Arrow": _arrow,
    "mask": lambda root: Own(
        root,
        lambda s, i: [root / "flat" / s.names[i], root / "flat_masks" / s.names[i].replace(".jpg", ".png")],
        names=_names(root),
    ),
    "mask in a tree": lambda root: Own(root, _with_mask, files=sorted(map(str, root.glob("images/*/*")))),
    "Subset": lambda root: random_split(_folder(root), [0.9, 0.1], torch.Generator().manual_seed(0))[0],
    "ConcatDataset": lambda root: ConcatDataset([_town(root, town) for town in TOWNS]),
    "unlike parts": lambda root: ConcatDataset([_town(root, TOWNS[0]), _town(root, TOWNS[2], masks=True)]),
    "Subset of a ConcatDataset": lambda root: Subset(
        ConcatDataset([Subset(_listed(root), range(1, 99)), _listed(root)]), np.arange(0, 200, 2)
    ),
    "own wrapper": lambda root: Wrapper(Subset(_folder(root), range(5, 100))),
    "own order": lambda root: Wrapper(_folder(root), np.random.default_rng(0).permutation(len(_names(root)))),
}


def hashed(root):
    """Only an epoch's experience tells its files."""
    return Own(root, lambda s, i: [root / f"hashed/{zlib.crc32(b'%d' % s.ids[i]):x}.jpg"], ids=_keys(root))


def drawn(root):
    """Nothing tells its files."""
    return Own(root, lambda self, i: [root / "flat" / random.choice(self.names)], names=_names(root))


def triplets(root):
    def paths(self, index):
        return [root / "flat" / name for name in (self.names[index], *random.sample(self.names, 2))]

    return Own(root, paths, names=_names(root))
