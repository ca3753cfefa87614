"""From measurements to the causes of a slow run, likeliest first."""

from __future__ import annotations

import math
from dataclasses import dataclass

INPUT_BOUND = 0.1  # The share of the time spent waiting, above which the input is worth a change.

_SMALL_SAMPLE_SECONDS = 2e-4
_CROWDED = 0.3  # The share of the loading time spent waiting for a core, above which that is a cause.


@dataclass(frozen=True)
class Advice:
    """A cause, by a name that programs can test; the edit that removes it; and the speed-up to expect."""

    cause: str
    text: str
    gain: float

    def __str__(self) -> str:
        return self.text + (f" Expect up to {self.gain:.1f}x." if self.gain >= 1.05 else "")


@dataclass(frozen=True)
class Evidence:
    waiting: float  # Shares of the run's time: all waiting for input,
    starting: float  # and the part of it at the starts of epochs.
    stages: dict[str, float]  # Seconds, summed over the workers.
    busy: float
    cpu: float
    cores_used: float
    workers: int
    cores: float
    samples: int
    batches: int
    has_images: bool
    is_gathered: bool  # Rows are already read a batch at a time.
    cpu_transforms: str  # The edit that would move them, or "".
    has_seed: bool
    has_cache: bool
    queued: float = 0.0  # Of `busy`, the seconds spent waiting for a core. It is 0 where the kernel keeps no count.
    can_cache: bool = False  # cache= would take this loader, and would hold its images.
    is_cache_full: bool = False
    has_read_ahead: bool = False
    can_decode_on_gpu: bool = False
    unseen: str = ""  # What in the dataset cannot be checked for edits.
    is_served: bool = False  # The DataLoader is inside another loader, whose own code
    own_code: float = 0.0  # takes this share of the time in next().
    out_of_sight: str = ""  # What the loader is, if it is iterated as it is.


def causes(facts: Evidence) -> list[Advice]:
    if facts.waiting <= INPUT_BOUND:
        return []
    ceiling = 1 / max(1 - facts.waiting, 0.01)
    busy = max(facts.busy, 1e-9)
    share = {stage: min(seconds / busy, 1.0) for stage, seconds in facts.stages.items()}
    cores, workers = max(1, math.floor(facts.cores)), facts.workers
    found: list[tuple[int, Advice]] = []

    def add(rank: int, cause: str, text: str, gain: float) -> None:
        found.append((rank, Advice(cause, text, min(gain, ceiling))))

    def without(part: float) -> float:
        return 1 / max(1 - part, 0.01)

    if facts.starting > INPUT_BOUND / 2:
        way = (
            "Let the epoch be longer"
            if facts.has_seed
            else "Pass seed= to CudaPrefetcher, so that workers read on into the next"
        )
        if facts.is_served or facts.out_of_sight:
            way = "Give its DataLoader persistent_workers=True, or let the epoch be longer"
        if facts.unseen:
            way = (
                f"The workers start again because the dataset holds {facts.unseen}, which cannot be checked for "
                "edits. If you make none there, give the DataLoader persistent_workers=True"
            )
        text = f"{facts.starting:.0%} of the time goes to waiting for each epoch's first batch. {way}."
        add(0 if facts.starting > facts.waiting / 2 else 8, "epoch-start", text, without(facts.starting))

    if facts.out_of_sight and facts.cpu < facts.busy / 2:  # It may wait for workers, a server or anything else.
        text = f"The time goes to waiting for {facts.out_of_sight}. Give it more workers, or profile it."
        add(1, "opaque-loader", text, 1.0)
        return [advice for _, advice in sorted(found, key=lambda item: item[0])]
    if facts.own_code > 0.3:
        text = f"The loader's own code, after its DataLoader, takes {facts.own_code:.0%} of the time in next()."
        add(1 if facts.own_code > 0.5 else 7, "slow-loader-code", text, without(facts.own_code))

    # Time off the CPU is spent waiting for a core or for storage. If the kernel does not say which, go by the load.
    queued, is_loaded = min(facts.queued / busy, 0.99), facts.cores_used > 0.6 * facts.cores
    is_crowded = workers > math.ceil(facts.cores) and (is_loaded or queued > _CROWDED)
    blocked = 0.0 if is_loaded and not queued else 1 - facts.cpu / busy / (1 - queued)
    storage = max(blocked, share["read"])
    if queued > _CROWDED and not is_crowded:
        text = f"Loading waits for a free core {queued:.0%} of its time. Stop other programs, or get more cores."
        add(8, "busy-cores", text, without(queued))
    if is_crowded:
        add(
            1,
            "too-many-workers",
            f"{workers} workers share {facts.cores:g} core{'s' * (facts.cores != 1)}. Set num_workers={cores}.",
            1.1,
        )
    if storage > 0.5 and facts.busy:
        way = ', or keep it with cache="host" or "disk"' if facts.can_cache and not facts.has_cache else ""
        text = f"Loading waits for storage {storage:.0%} of its time. Use more workers or a local disk{way}."
        text += " Reading its files ahead is not enough; see docs/slow-storage.md." * facts.has_read_ahead
        add(2, "slow-storage", text, without(storage))

    rows = share["dataset"] + share["collate"]
    is_small = facts.samples >= 4 * facts.batches and facts.cpu < _SMALL_SAMPLE_SECONDS * facts.samples
    if is_small and rows > 0.5 and not facts.has_images and not facts.is_gathered:
        text = (
            f"Small samples are read one by one, at {1e6 * facts.cpu / facts.samples:.0f} microseconds each. "
            "Put the columns in an ArrayDataset, which CudaPrefetcher reads a batch at a time."
        )
        add(3, "per-row-getitem", text, without(rows))
    elif share["dataset"] > 0.3 and storage <= 0.5:
        text = f"The dataset's own code takes {share['dataset']:.0%} of the loading time. Profile its __getitem__"
        add(7, "slow-dataset", f"{text}.", without(share["dataset"]))
    elif share["collate"] > 0.3:
        way = "Profile the collate function" if facts.is_served else "Move its arithmetic to batch_transform="
        text = f"Collating takes {share['collate']:.0%} of the loading time. {way}."
        add(7, "slow-collate", text, without(share["collate"]))

    if facts.cpu_transforms and share["transform"] > 0.2:
        text = f"Transforms on the CPU take {share['transform']:.0%} of the loading time: {facts.cpu_transforms}."
        add(4 if share["transform"] > share["decode"] else 7, "cpu-transform", text, without(share["transform"]))
    if workers <= facts.cores / 2 and not facts.is_gathered and facts.busy:
        text = f"There are {facts.cores:g} cores and num_workers={workers}. Set num_workers={cores}."
        add(5, "too-few-workers", text, cores / workers if workers else cores + 1)
    if share["decode"] > 0.3:
        ways = ['pass decode="gpu"'] * facts.can_decode_on_gpu
        if facts.is_cache_full:
            ways.append("raise the full cache's max_bytes or lower its max_side")
        elif facts.can_cache:
            ways.append("wait until the cache has met every image" if facts.has_cache else 'pass cache="host"')
        way = ", or ".join([*ways, "store smaller JPEGs"])
        text = f"Decoding takes {share['decode']:.0%} of the loading time. {way[0].upper()}{way[1:]}."
        add(6, "slow-decoding", text, without(share["decode"]))
    if not found:
        add(
            9,
            "loader-overhead",
            "The time goes to handing over batches, not to making them. Use larger batches.",
            ceiling,
        )
    return [advice for _, advice in sorted(found, key=lambda item: (item[0], -item[1].gain))]
