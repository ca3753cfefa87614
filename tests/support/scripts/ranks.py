"""Run by test_frameworks.py under torchrun, on gloo. Each rank saves what it saw: ranks.py FOLDER."""

import json
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from prefetch import CudaPrefetcher, Sharded, diagnose

FOLDER = Path(sys.argv[1])
COUNTS = [3, 20, 8, 5]


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index, torch.rand(1)


def read(source):
    return ((100 * source + number, torch.rand(1)) for number in range(COUNTS[source]))


def listed(batch):
    return [part.flatten().tolist() for part in batch]


def ddp(loader):
    model, seen = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), []
    with CudaPrefetcher(loader, "cpu", seed=0) as batches:
        for batch in batches:
            model(batch[1]).sum().backward()
            seen.append(listed(batch))
    return seen


class Module(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.layer, self.seed, self.seen = torch.nn.Linear(1, 1), seed, []

    def train_dataloader(self):
        return CudaPrefetcher(DataLoader(Noisy(), 2, shuffle=True, num_workers=1), "cpu", seed=self.seed)

    def training_step(self, batch):
        self.seen.append(listed(batch))
        return self.layer(batch[1]).sum()

    def validation_step(self, batch):
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(seed, *, from_hook=False, resume=None):
    saver = ModelCheckpoint(
        FOLDER / str(seed), "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=[saver], **quiet)
    module = Module(seed)
    loaders = (
        (None, None)
        if from_hook
        else (module.train_dataloader(), CudaPrefetcher(DataLoader(Noisy(), 4), "cpu", seed=seed))
    )
    if from_hook:
        module.validation_step = None
    trainer.fit(module, *loaders, ckpt_path=resume and FOLDER / str(seed) / f"step={resume}.ckpt")
    return module.seen


def accumulate(accelerator, **options):
    torch.manual_seed(0)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(Noisy(), 2, shuffle=True, num_workers=1))
    loader, seen = CudaPrefetcher(loader, "cpu", **options) if options else loader, []
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch[1]).sum())
                seen.append([*listed(batch), accelerator.sync_gradients])
    return seen


def main():
    dist.init_process_group("gloo")
    unsharded = DataLoader(range(200), 2)
    results = {
        "map": ddp(DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy()), num_workers=1)),
        "stream": ddp(DataLoader(Sharded(range(4), read, shuffle=4, length=COUNTS), 2, num_workers=2)),
        "diagnosis": diagnose(unsharded, lambda batch: None, batches=4).advice[0].cause,
        "lightning": fit(0),
        "hook": fit(0, from_hook=True),
        "resumed": {step: fit(0, resume=step) for step in (7, 5, 2)},  # Each overwrites the later ones.
        "unseeded": [fit(None), fit(None, resume=5)],
    }
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    results["accelerate"] = [accumulate(accelerator, **options) for options in ({}, {"depth": 3}, {"seed": 0})]
    (FOLDER / f"{dist.get_rank()}.json").write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    main()
