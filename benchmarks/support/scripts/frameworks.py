"""Training scripts as their frameworks' users write them. They know nothing of cuda-prefetch.

    python frameworks.py NAME PHOTOS SCRATCH [TURNS]

It trains for a few steps and prints the losses. Given the named pipe TURNS, it takes the loader that the framework
built through one epoch for each line that comes down that pipe, and says how many images there were.
"""

from __future__ import annotations

import itertools
import json
import random
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

NAME, PHOTOS, SCRATCH, TURNS = *sys.argv[1:2], *map(Path, sys.argv[2:4]), sys.argv[4:]
BATCH, STEPS, CPU = 50, 4, torch.device("cpu")
FILES = sorted(PHOTOS.glob("*/*"))
CLASSES = len({path.parent for path in FILES})


def say(value: Any) -> None:
    print(f"\nRESULT {json.dumps(value)}", flush=True)


def finish(loader: Iterable[Any], train: Callable[[], list[float]], images: int = len(FILES)) -> None:
    if not TURNS:
        return say([float(loss) for loss in train()])
    with open(TURNS[0]) as turns:
        for _ in turns:
            for _ in loader:
                pass
            say(images)


def model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 4, 8, 8), nn.Dropout(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(64, CLASSES)
    )


def folder() -> datasets.ImageFolder:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return datasets.ImageFolder(PHOTOS, transforms.Compose([*steps, normalize]))


def loop(loader: Iterable[Any], device: Any = None, parts: Callable[[Any], Any] = tuple) -> None:
    def train() -> list[float]:
        place = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        net, losses = model().to(place), []
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        for images, labels in map(parts, itertools.chain(loader, loader)):
            loss = nn.functional.cross_entropy(net(images.to(place)), labels.to(place))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    finish(loader, train)


def plain(rank: int | None = None) -> None:
    """A spawned process spawns its workers too, and each would import torch again for each epoch."""
    torch.manual_seed(0)
    loop(DataLoader(folder(), BATCH, shuffle=True, num_workers=1, persistent_workers=rank is not None))


def subclass() -> None:
    class Counting(DataLoader):
        def __iter__(self) -> Any:
            for self.count, batch in enumerate(super().__iter__()):
                yield batch

    loop(Counting(folder(), BATCH, shuffle=True, num_workers=1))


def spawned() -> None:
    torch.multiprocessing.spawn(plain)


def timm(**settings: Any) -> None:
    from timm.data import create_dataset, create_loader

    device = torch.device("cuda") if torch.cuda.is_available() else CPU
    loop(create_loader(create_dataset("", PHOTOS), (3, 224, 224), BATCH, True, device=device, **settings), device)


def timm_mixup() -> None:
    from timm.data import FastCollateMixup

    timm(auto_augment="rand-m9-mstd0.5-inc1", collate_fn=FastCollateMixup(0.8, 1.0, num_classes=CLASSES))


def trainer() -> None:
    from transformers import Trainer, TrainingArguments

    class Rows(datasets.ImageFolder):
        def __getitem__(self, index: int) -> dict[str, Any]:
            return dict(zip(("pixel_values", "labels"), super().__getitem__(index)))

    class Model(nn.Sequential):
        def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
            return {"loss": nn.functional.cross_entropy(super().forward(pixel_values), labels)}

    arguments = TrainingArguments(SCRATCH, max_steps=4 * STEPS, logging_steps=1, save_strategy="no")
    made = Trainer(Model(*model()), arguments, train_dataset=Rows(PHOTOS, folder().transform))

    def train() -> list[float]:
        made.train()
        return [row["loss"] for row in made.state.log_history if "loss" in row]

    finish(made.get_train_dataloader(), train)


def lightning() -> None:
    import lightning

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = model()

        def training_step(self, batch: Any) -> torch.Tensor | None:
            if TURNS:
                return None
            losses.append(loss := nn.functional.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.01)

    def fit(epochs: int) -> list[Any]:
        loader = DataLoader(folder(), BATCH, shuffle=True, num_workers=1)
        lightning.Trainer(max_epochs=epochs, default_root_dir=SCRATCH, devices=1).fit(Module(), loader)
        return [loss.item() for loss in losses]

    finish(type("Fitting", (), {"__iter__": lambda _: iter(fit(1))})(), lambda: fit(2))


def mmengine() -> None:
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    losses = []

    class Model(BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.net = model()

        def forward(self, images: torch.Tensor, labels: torch.Tensor, mode: str) -> dict[str, Any]:
            losses.append(loss := nn.functional.cross_entropy(self.net(images), labels))
            return {"loss": loss}

    data = {"dataset": folder(), "batch_size": BATCH, "num_workers": 1, "collate_fn": {"type": "default_collate"}}
    runner = Runner(
        Model(),
        str(SCRATCH),
        {**data, "sampler": {"type": "DefaultSampler", "shuffle": True}},
        train_cfg={"by_epoch": True, "max_epochs": 2},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.01}},
        randomness={"seed": 0},
    )
    finish(runner.train_dataloader, lambda: runner.train() and [loss.item() for loss in losses])


def _ultralytics(made: Any, data: Path, batches: Any) -> None:
    """On a CPU its trainer has no workers."""
    losses: list[float] = []

    class Started(Exception):
        pass

    def start(trainer: Any) -> None:
        if TURNS:
            finish(trainer.train_loader, list)
            raise Started

    made.add_callback("on_train_start", start)
    made.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
    try:
        made.train(
            data=data, epochs=1, project=SCRATCH, plots=False, val=False, amp=False, **({} if TURNS else batches)
        )
    except Started:
        return
    say(losses)


def _linked(target: Path, files: Iterable[Path], name: Callable[[Path], str]) -> None:
    for path in files:
        (link := target / name(path)).parent.mkdir(parents=True, exist_ok=True)
        link.write_bytes(path.read_bytes())


def ultralytics_classifier() -> None:
    from ultralytics import YOLO

    for split, files in (("train", FILES), ("val", FILES[::20])):
        _linked(SCRATCH / "data" / split, files, lambda path: f"{path.parent.name}/{path.stem}.jpg")
    _ultralytics(YOLO("yolo11n-cls.yaml"), SCRATCH / "data", {"fraction": 0.5})


def ultralytics_detector() -> None:
    from ultralytics import YOLO

    for split, files in (("train", FILES), ("val", FILES[:2])):
        _linked(SCRATCH / "images" / split, files, lambda path: f"{path.stem}.jpg")
        (SCRATCH / "labels" / split).mkdir(parents=True)
        for path in files:
            (SCRATCH / "labels" / split / f"{path.stem}.txt").write_text("0 0.5 0.5 0.4 0.3\n")
    (SCRATCH / "data.yaml").write_text(f"path: {SCRATCH}\ntrain: images/train\nval: images/val\nnames: [thing]\n")
    _ultralytics(YOLO("yolo11n.yaml"), SCRATCH / "data.yaml", {"fraction": 0.08, "batch": 4})


def fastai() -> None:
    from fastai.vision.all import ImageDataLoaders, Learner, RandomResizedCrop, set_seed

    set_seed(0)
    loaders = ImageDataLoaders.from_folder(PHOTOS, valid_pct=0.04, seed=0, item_tfms=RandomResizedCrop(224))
    learner = Learner(loaders, model(), path=SCRATCH)

    def train() -> list[float]:
        with learner.no_bar():
            learner.fit(2)
        return learner.recorder.losses

    finish(loaders.train, train, len(loaders.train) * loaders.bs)


def monai() -> None:
    from monai import data, utils
    from monai import transforms as T

    utils.set_determinism(0)
    read = T.LoadImaged("image", reader="PILReader", converter=lambda image: image.convert("RGB"))
    steps = [T.EnsureChannelFirstd("image"), T.ScaleIntensityd("image"), T.Resized("image", (224, 224))]
    recipe = T.Compose([read, *steps, T.RandFlipd("image", 0.5, 0)])
    rows = [{"image": path, "label": label} for path, label in folder().samples]
    loader = data.DataLoader(data.Dataset(rows, recipe), 1, batch_size=BATCH, shuffle=True)
    loop(loader, parts=lambda batch: (batch["image"], batch["label"]))


def detectron2() -> None:
    from detectron2 import config, data, model_zoo, modeling, solver, utils
    from detectron2.utils import events

    def rows() -> list[dict[str, Any]]:
        boxes = [{"bbox": [20, 20, 60, 50], "bbox_mode": 0, "category_id": 0}]
        sizes = (dict(zip(("width", "height"), Image.open(path).size)) for path in FILES)
        return [{"file_name": str(path), "annotations": boxes, **size} for path, size in zip(FILES, sizes)]

    data.DatasetCatalog.register("photos", rows)
    settings = config.get_cfg()
    settings.merge_from_file(model_zoo.get_config_file("COCO-Detection/retinanet_R_50_FPN_1x.yaml"))
    settings.merge_from_list(["DATASETS.TRAIN", ("photos",), "MODEL.DEVICE", "cpu", "SOLVER.IMS_PER_BATCH", 2])
    settings.merge_from_list(["MODEL.RESNETS.NORM", "BN", "SOLVER.BASE_LR", 1e-4])
    utils.env.seed_all_rng(1)
    batches = iter(data.build_detection_train_loader(settings))

    def train() -> list[float]:
        net, losses = modeling.build_model(settings), []
        optimizer = solver.build_optimizer(settings, net)
        with events.EventStorage():
            for batch in itertools.islice(batches, 2):
                losses.append(sum(net(batch).values()))
                optimizer.zero_grad()
                losses[-1].backward()
                optimizer.step()
        return [loss.item() for loss in losses]

    finish(type("Some", (), {"__iter__": lambda _: itertools.islice(batches, len(FILES) // 2)})(), train)


if __name__ == "__main__":
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    globals()[NAME]()
