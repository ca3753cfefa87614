"""Answers plan() and report() from an engine's state."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from .. import _machine, assembly
from .._seeding import OwnDraws
from .._torch_private import copy_of_loader
from ..engine import Engine, Run
from ..epochs import order
from ..images.placement import decoder_of, held_back, offloaded, reasons, why_nothing_moves
from ..images.setup import ImageSetup
from ..monitor.stats import CPU, HELD, BatchStats
from ..readers.kinds import Kind
from .causes import INPUT_BOUND, Evidence, causes
from .plan import Plan
from .report import Report

_TRIAL_SAMPLES = 8


def _trial(engine: Engine, device: torch.device) -> BatchStats:
    """Makes a small batch on the side, with the user's generators and sampler left alone."""
    loader = engine.loader
    index = list(range(min(_TRIAL_SAMPLES, order.length_of(loader.dataset) or 0)))
    if not index:
        return BatchStats()
    is_listed = loader.batch_sampler is not None or order.stock_sampler(loader) is not None
    tasks = {"batch_sampler" if loader.batch_sampler is not None else "sampler": [index if is_listed else 0]}
    # A dataset that expects workers may open things that must not be open at a later fork.
    small = copy_of_loader(
        loader, **tasks, num_workers=min(loader.num_workers, 1), generator=None, persistent_workers=False
    )
    is_off = ImageSetup.of(engine.options, device).no_offload
    changes: dict[str, Any] = {"offload": not is_off, "batch_transform": None, "seed": None, "cache": None}
    trial = Engine(small, dataclasses.replace(engine.options, device="cpu", **changes), is_trial=True)
    try:
        with OwnDraws(0, once=True):
            list(Run(trial))
    finally:
        trial.close()
    stats = trial.meter.total
    stats.transforms = {
        name: {(where, is_off if why == "offload=False" else why) for where, why in placed}
        for name, placed in stats.transforms.items()
    }
    return stats


def plan_of(engine: Engine) -> Plan:
    loader, kind, options, parts = engine.loader, engine.kind, engine.options, engine.parts
    device = engine.device or options.resolve_device()
    stats = engine.meter.total if engine.meter.batches or kind is not Kind.MAP else _trial(engine, device)
    job = assembly.job_for(loader, kind, options, ImageSetup.of(options, device))
    workers = engine.meter.workers if engine.device else getattr(loader, "num_workers", 0) * (kind is not Kind.OPAQUE)
    here = f"{workers} worker{'s' * (workers > 1)}" if workers else "caller"
    reading = {
        Kind.OPAQUE: f"a {type(loader).__name__}, iterated as it is",
        Kind.GENERATED: "generated",
        Kind.STREAM: "a stream" + ("" if engine.meter.batches else "; its transforms show after the first batch"),
        Kind.MAP: "one gather a batch" if job.gathers else "sample by sample",
    }
    rows = [("read", str(device) if kind is Kind.GENERATED else here, reading[kind])]
    if options.cache is not None:
        held = (
            f"{parts.cache.images:,} images, {_machine.size_text(parts.cache.bytes)}" if parts and parts.cache else ""
        )
        rows.append(("cache", "host" if parts and parts.cache and parts.cache.on_host else options.cache.where, held))
    decoder, how = decoder_of(stats, not job.images.no_offload)
    if stats.decoders or stats.transforms:
        rows.append(("decode", here, f"{decoder}: {how}"))
    moved, on_cpu = offloaded(stats.transforms), reasons(stats.transforms, CPU, HELD)
    backend = parts.runner.backend_name if parts else "Triton" if device.type == "cuda" else "PyTorch"
    for name in stats.transforms:
        if name in moved:
            rows.append(
                (
                    name,
                    str(device),
                    f"{backend}; for some samples {here}: {on_cpu[name]}" if name in on_cpu else backend,
                )
            )
        elif name in on_cpu:
            rows.append((name, here, on_cpu[name]))
    if (
        not stats.transforms
        and not job.gathers
        and not job.images.no_offload
        and (stats.samples or kind is Kind.OPAQUE)
    ):
        rows.append(("offload", "none", why_nothing_moves(getattr(loader, "dataset", None), stats.transforms)))
    if options.batch_transform is not None:
        rows.append(("batch_transform", str(device), ""))
    return Plan(moved, on_cpu, decoder, rows)


def evidence_of(engine: Engine) -> Evidence:
    meter, stream, parts, options = engine.meter, engine.stream, engine.parts, engine.options
    stream.settle()
    total, seconds = meter.total, max(meter.wall + meter.later_starts, 1e-9)
    waited = stream.times.starved if stream.is_async else meter.waited
    stages = {stage: getattr(total, stage) for stage in ("read", "decode", "transform", "dataset", "collate")}
    stuck = reasons(total.transforms, CPU, HELD)
    return Evidence(
        waiting=min((waited + meter.later_starts) / seconds, 1.0),
        starting=meter.later_starts / seconds,
        stages={**stages, "copy": stream.times.copy, "augment": stream.times.augment},
        busy=meter.busy,
        cpu=total.cpu,
        cores_used=total.cpu / (seconds + (meter.first_start or 0)),
        workers=meter.workers,
        cores=_machine.cores(),
        samples=total.samples,
        batches=meter.batches,
        has_images=bool(total.transforms or total.decoders),
        is_gathered=engine.kind in (Kind.GENERATED, Kind.OPAQUE) or (parts is not None and parts.job.gathers),
        cpu_transforms=held_back(total.transforms) or "; ".join(dict.fromkeys(stuck.values())),
        has_seed=options.seed is not None,
        has_cache=options.cache is not None,
    )


def device_name(device: torch.device | None) -> str:
    return torch.cuda.get_device_name(device) if device is not None and device.type == "cuda" else "the CPU"


def report_of(engine: Engine) -> Report:
    meter, stream, parts, facts = engine.meter, engine.stream, engine.parts, evidence_of(engine)
    seconds = meter.wall + meter.later_starts
    memory = {"ring": parts.ring.bytes if parts and parts.ring else 0}
    if engine.options.cache is not None:
        memory["cache"] = (
            0 if not parts else parts.cache.bytes if parts.cache else parts.table.bytes if parts.table else 0
        )
    return Report(
        bound="input" if facts.waiting > INPUT_BOUND else "compute",
        wait_share=facts.waiting,
        batches=meter.batches,
        seconds=seconds,
        stages=facts.stages,
        workers=meter.workers,
        worker_busy=min(meter.busy / (meter.workers * (seconds + (meter.first_start or 0)) or float("inf")), 1.0),
        epoch_starts=list(meter.epoch_starts),
        memory=memory,
        failed=meter.failed,
        failures=dict(meter.failures),
        restarts=meter.restarts,
        advice=causes(facts)[:2],
        device=device_name(engine.device),
        _spans=lambda: meter.spans() + stream.spans(),
    )
