"""Loaders shaped like popular training code, built with the real libraries.

Each takes a folder of class folders of JPEGs, a scratch folder, a function that scales the usual image sizes, and
DataLoader's arguments. test_real_pipelines.py checks them and `python benchmarks real_code` times them.
"""

import io
import pathlib
import random
import tarfile

import torch
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import functional as F
from torchvision.transforms import v2

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC = v1.InterpolationMode.BICUBIC
PIPELINES = {}


def pipeline(target, needs=None, levels=0.0):
    """`target` is how many times less worker CPU it should take, and `levels` how far its pixels may be off."""

    def register(make):
        make.target, make.needs, make.levels = target, needs, levels
        PIPELINES[make.__name__] = make
        return make

    return register


def paths_in(folder):
    return sorted(path for path in pathlib.Path(folder).glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg"))


def standard(size, t=v1):
    to_float = [v1.ToTensor()] if t is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return t.Compose([t.RandomResizedCrop(size), t.RandomHorizontalFlip(), *to_float, t.Normalize(MEAN, STD)])


class Own(Dataset):
    def __init__(self, items, make):
        self.items, self.make = items, make

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.make(self.items[index]), index


@pipeline(2.7)
def image_folder(folder, scratch, px, **settings):
    return DataLoader(ImageFolder(folder, standard(px(224))), **settings)


@pipeline(2.7)
def image_folder_v2(folder, scratch, px, **settings):
    return DataLoader(ImageFolder(folder, standard(px(224), v2)), **settings)


@pipeline(4)
def image_folder_heavy(folder, scratch, px, **settings):
    steps = [v1.RandomResizedCrop(px(224)), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.TrivialAugmentWide()]
    recipe = v1.Compose([*steps, v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomErasing(0.1)])
    return DataLoader(ImageFolder(folder, recipe), **settings)


@pipeline(2.3)
def own_dataset(folder, scratch, px, **settings):
    recipe = standard(px(224))
    return DataLoader(Own(paths_in(folder), lambda path: recipe(Image.open(path).convert("RGB"))), **settings)


@pipeline(2.3, "lmdb")
def lmdb_bytes(folder, scratch, px, **settings):
    import lmdb

    paths, recipe = paths_in(folder), standard(px(224))
    store = lmdb.open(str(scratch / f"lmdb{len(list(scratch.iterdir()))}"), map_size=1 << 30, lock=False, sync=False)
    with store.begin(write=True) as writing:
        for path in paths:
            writing.put(path.name.encode(), path.read_bytes())

    def make(path):
        buffer = io.BytesIO()
        with store.begin() as reading:
            buffer.write(reading.get(path.name.encode()))
        buffer.seek(0)
        return recipe(Image.open(buffer).convert("RGB"))

    return DataLoader(Own(paths, make), **settings)


def _parquet(folder, scratch):
    import pyarrow as pa
    import pyarrow.parquet as pq

    file, paths = scratch / "images.parquet", paths_in(folder)
    if not file.exists():
        images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
        pq.write_table(pa.table({"image": images, "label": range(len(paths))}), file, compression="none")
    return file


@pipeline(2.3, "pyarrow")
def parquet_bytes(folder, scratch, px, **settings):
    import pyarrow.parquet as pq

    recipe, column = standard(px(224)), pq.read_table(_parquet(folder, scratch))["image"]
    return DataLoader(
        Own(column, lambda cell: recipe(Image.open(io.BytesIO(cell["bytes"].as_py())).convert("RGB"))), **settings
    )


@pipeline(2.3)
def one_by_one(folder, scratch, px, **settings):
    crop, flip, to_tensor = v1.RandomResizedCrop(px(224)), v1.RandomHorizontalFlip(), v1.ToTensor()

    def make(path):
        with Image.open(path) as file:
            return to_tensor(flip(crop(file.convert("RGB")))) * 2 - 1

    return DataLoader(Own(paths_in(folder), make), **settings)


@pipeline(2.3)
def functional_calls(folder, scratch, px, **settings):
    def make(path):
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        box = v1.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
        image = F.resized_crop(image, *box, [px(224), px(224)])
        image = F.hflip(image) if random.random() < 0.5 else image
        return F.pil_to_tensor(image).float() / 255 * 2 - 1

    return DataLoader(Own(paths_in(folder), make), **settings)


@pipeline(2, levels=2 / min(STD))
def decode_image_and_sequential(folder, scratch, px, **settings):
    steps = [v1.RandomResizedCrop(px(224)), v1.RandomHorizontalFlip(), v1.ConvertImageDtype(torch.float32)]
    recipe = torch.nn.Sequential(*steps, v1.Normalize(MEAN, STD))
    return DataLoader(Own(paths_in(folder), lambda path: recipe(decode_image(str(path), "RGB"))), **settings)


def _hugging_face(folder, scratch, **options):
    import datasets

    datasets.disable_progress_bars()
    features = datasets.Features({"image": datasets.Image(), "label": datasets.Value("int64")})
    kind = datasets.IterableDataset if options.get("streaming") else datasets.Dataset
    where = {} if options.get("streaming") else {"cache_dir": str(scratch / "datasets")}
    return kind.from_parquet(str(_parquet(folder, scratch)), features=features, **where)


def _pixels_and_labels(rows):
    pixels = torch.stack([row["pixel_values"] for row in rows])
    return {"pixel_values": pixels, "labels": torch.tensor([row["label"] for row in rows])}


def _with_pixel_values(dataset, recipe):
    def prepare(columns):
        columns["pixel_values"] = [recipe(image.convert("RGB")) for image in columns["image"]]
        return columns

    return dataset.with_transform(prepare)


@pipeline(2.1, "datasets")
def hugging_face_mapped(folder, scratch, px, **settings):
    dataset = _with_pixel_values(_hugging_face(folder, scratch), standard(px(224)))
    return DataLoader(dataset, collate_fn=_pixels_and_labels, **settings)


@pipeline(2.1, "datasets")
def hugging_face_streaming(folder, scratch, px, **settings):
    recipe, stream = standard(px(224)), _hugging_face(folder, scratch, streaming=True)
    stream = stream.map(lambda row: {"pixel_values": recipe(row["image"].convert("RGB"))}, remove_columns="image")
    return DataLoader(stream, **settings)


@pipeline(2.1, "webdataset")
def webdataset_pil(folder, scratch, px, **settings):
    import webdataset

    shard = scratch / "shard.tar"
    with tarfile.open(shard, "w") as archive:
        for number, path in enumerate(paths_in(folder)):
            for suffix, data in (("jpg", path.read_bytes()), ("cls", str(number).encode())):
                entry = tarfile.TarInfo(f"{number:05}.{suffix}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    stream = webdataset.WebDataset(str(shard), shardshuffle=False).decode("pil").to_tuple("jpg", "cls")
    return webdataset.WebLoader(stream.map_tuple(standard(px(224)), int), **settings)


def _open_clip(folder, size, is_train, settings):
    import open_clip

    recipe = open_clip.image_transform(size, is_train=is_train)
    return DataLoader(Own(paths_in(folder), lambda path: recipe(Image.open(path))), **settings)


@pipeline(2.3, "open_clip")
def open_clip_training(folder, scratch, px, **settings):
    return _open_clip(folder, px(224), True, settings)


@pipeline(2.3, "open_clip")
def open_clip_validation(folder, scratch, px, **settings):
    return _open_clip(folder, px(224), False, settings)


def _timm(folder, size, settings, **options):
    import timm.data

    return DataLoader(
        timm.data.ImageDataset(str(folder), transform=timm.data.create_transform(size, **options)), **settings
    )


@pipeline(2.3, "timm")
def timm_training(folder, scratch, px, **settings):
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"}
    return _timm(folder, px(224), settings, is_training=True, **options)


@pipeline(2.3, "timm")
def timm_validation(folder, scratch, px, **settings):
    return _timm(folder, px(224), settings, interpolation="bicubic")


def _timms_loader(folder, size, settings, **options):
    """The DataLoader that create_loader builds. Its PrefetchLoader works in the main process."""
    import timm.data

    settings = {"num_workers": 0, **settings, **options, "device": torch.device("cpu")}
    return timm.data.create_loader(
        timm.data.ImageDataset(str(folder)), (3, size, size), is_training=True, **settings
    ).loader


@pipeline(3, "timm")
def timm_create_loader(folder, scratch, px, **settings):
    return _timms_loader(folder, px(224), settings)


@pipeline(3, "timm")
def timm_with_mixup(folder, scratch, px, **settings):
    from timm.data import FastCollateMixup

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "collate_fn": FastCollateMixup(0.8, 1.0)}
    return _timms_loader(folder, px(224), settings, **options)


@pipeline(4, "datasets")
def diffusers_text_to_image(folder, scratch, px, **settings):
    steps = [v1.Resize(px(512), v1.InterpolationMode.LANCZOS), v1.RandomCrop(px(512)), v1.Lambda(lambda image: image)]
    recipe = v1.Compose([*steps, v1.ToTensor(), v1.Normalize([0.5], [0.5])])

    def collate(rows):
        batch = _pixels_and_labels(rows)
        batch["pixel_values"] = batch["pixel_values"].to(memory_format=torch.contiguous_format).float()
        return batch

    return DataLoader(_with_pixel_values(_hugging_face(folder, scratch), recipe), collate_fn=collate, **settings)


@pipeline(4, "lightly")
def lightly_simclr(folder, scratch, px, **settings):
    from lightly.transforms import SimCLRTransform

    return DataLoader(ImageFolder(folder, SimCLRTransform(px(224))), **settings)


@pipeline(4, "lightly")
def lightly_dino(folder, scratch, px, **settings):
    from lightly.transforms import DINOTransform

    return DataLoader(ImageFolder(folder, DINOTransform(px(224), local_crop_size=px(96))), **settings)


class Sometimes:
    """The kind of class that research code writes around a Pillow call."""

    def __init__(self, chance, change):
        self.chance, self.change = chance, change

    def __call__(self, image):
        return self.change(image) if random.random() < self.chance else image


def _pillow_blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def _multi_crop(px, blur, solarize):
    colours = v1.Compose([v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), v1.RandomGrayscale(0.2)])
    finish = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])

    def view(size, scale, *extra):
        crop = v1.RandomResizedCrop(px(size), scale, interpolation=BICUBIC)
        return v1.Compose([crop, v1.RandomHorizontalFlip(), colours, *extra, finish])

    views = [view(224, (0.4, 1), blur(1)), view(224, (0.4, 1), blur(0.1), solarize)]
    views += [view(96, (0.05, 0.4), blur(0.5))] * 8
    return lambda image: [make(image) for make in views]


@pipeline(3)
def dino_pillow_classes(folder, scratch, px, **settings):
    views = _multi_crop(px, lambda chance: Sometimes(chance, _pillow_blur), Sometimes(0.2, ImageOps.solarize))
    return DataLoader(ImageFolder(folder, views), **settings)


@pipeline(4, levels=None)  # A level of the blur's may cross the solarize threshold.
def dinov2_half(folder, scratch, px, **settings):
    views = _multi_crop(px, lambda chance: v1.RandomApply([v1.GaussianBlur(9)], chance), v1.RandomSolarize(128, 0.2))

    def collate(samples):
        large = torch.stack([crops[at] for at in range(2) for crops, _ in samples])
        small = torch.stack([crops[at] for at in range(2, 10) for crops, _ in samples])
        return {"global": large.to(torch.half), "local": small.to(torch.half)}

    return DataLoader(Own(paths_in(folder), lambda path: views(_from_bytes(path))), collate_fn=collate, **settings)


def _from_bytes(path):
    return Image.open(io.BytesIO(path.read_bytes())).convert(mode="RGB")


@pipeline(3, "timm")
def deit_three_augment(folder, scratch, px, **settings):
    from timm.data.transforms import RandomResizedCropAndInterpolation

    choices = [Sometimes(1, change) for change in (v1.Grayscale(3), ImageOps.solarize, _pillow_blur)]
    steps = [RandomResizedCropAndInterpolation(px(224), interpolation="bicubic"), v1.RandomHorizontalFlip()]
    steps += [v1.RandomChoice(choices), v1.ColorJitter(0.3, 0.3, 0.3), v1.ToTensor()]
    return DataLoader(
        ImageFolder(folder, v1.Compose([*steps, v1.Normalize(torch.tensor(MEAN), torch.tensor(STD))])), **settings
    )


@pipeline(2, "transformers")
def image_processor_in_dataset(folder, scratch, px, **settings):
    from transformers import ViTImageProcessor

    processor = ViTImageProcessor(size={"height": px(224), "width": px(224)})

    def make(path):
        return processor(Image.open(path).convert("RGB"), return_tensors="pt")["pixel_values"].squeeze(0)

    return DataLoader(Own(paths_in(folder), make), **settings)


@pipeline(2, "transformers")
def image_processor_in_collate(folder, scratch, px, **settings):
    from transformers import CLIPImageProcessor

    processor = CLIPImageProcessor(size={"shortest_edge": px(224)}, crop_size=px(224))

    def collate(samples):
        return dict(processor([image for image, _ in samples], return_tensors="pt"))

    return DataLoader(ImageFolder(folder), collate_fn=collate, **settings)
