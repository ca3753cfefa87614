"""Answers plan() and report() from an engine's state."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from .. import _machine
from .._native import has_ring
from .._options import Cache
from .._seeding import OwnDraws
from .._torch_private import copy_of_loader
from ..engine import Engine
from ..epochs.order import Sampled
from ..images import ImageCache, ImageSetup, decoder_of, held_back, offloaded, reasons, transform_rows
from ..monitor.stats import CPU, HELD, BatchStats
from ..readers import source_of
from ..readers.checks import reason_for, why_cache_is_empty
from ..readers.map import MapSource
from ..readers.opaque import OpaqueSource
from .causes import INPUT_BOUND, Evidence, causes
from .plan import Plan
from .report import Report

_TRIAL_SAMPLES = 8


def _setup_of(engine: Engine, device: torch.device) -> ImageSetup:
    return engine.parts.images if engine.parts else ImageSetup.of(engine.options, device, follows=bool(engine.follower))


def _trial(engine: Engine, device: torch.device) -> BatchStats:
    """Makes a small batch on the side, with the user's generators and sampler left alone."""
    loader = engine.loader
    with OwnDraws(0, once=True):
        task = next(Sampled(loader).rehearsed(0, 0, 0) or iter(()), None)
    if task is None:
        return BatchStats()
    index = task[0] if loader.batch_sampler is None else list(task[0])[:_TRIAL_SAMPLES]
    tasks = {"batch_sampler" if loader.batch_sampler is not None else "sampler": [index]}
    # A dataset that expects workers may open things that must not be open at a later fork.
    small = copy_of_loader(
        loader, **tasks, num_workers=min(loader.num_workers, 1), generator=None, persistent_workers=False
    )
    setup = _setup_of(engine, device)
    is_off = setup.no_offload
    offload = False if is_off else "auto" if setup.exact else True
    changes: dict[str, Any] = {"offload": offload, "batch_transform": None, "seed": None, "cache": None}
    trial = Engine(
        small, dataclasses.replace(engine.options, device=torch.device("cpu"), decode="cpu", **changes), is_quiet=True
    )
    try:
        with OwnDraws(0, once=True):
            list(trial.start())
    finally:
        trial.close()
    stats = trial.meter.total
    stats.transforms = {
        name: {(where, is_off if why == "offload=False" else why) for where, why in placed}
        for name, placed in stats.transforms.items()
    }
    return stats


def plan_of(outer: Engine, inners: Sequence[Engine] = ()) -> Plan:
    """The `inners` read datasets underneath the loader's own code."""
    if not inners:
        return _plan_of_one(outer)
    plans, last = [*map(_plan_of_one, inners)], _plan_of_one(outer)
    rows = [row for plan in plans for row in plan._rows]
    rows.append((type(outer.loader).__name__, "caller", "it has its own way of iterating, which runs as it is"))
    rows += [row for row in last._rows if row[0] in (*last.offloaded, *last.on_cpu, "batch_transform")]
    moved = dict.fromkeys(name for plan in (*plans, last) for name in plan.offloaded)
    on_cpu = {name: why for plan in (*plans, last) for name, why in plan.on_cpu.items()}
    return Plan(list(moved), on_cpu, plans[0].decoder, rows)


def _plan_of_one(engine: Engine) -> Plan:
    source, options, parts, meter = engine.source, engine.options, engine.parts, engine.meter
    device, can_try = engine.device or options.resolve_device(), type(source) is MapSource
    stats = _trial(engine, device) if can_try and not meter.batches else meter.total
    setup = _setup_of(engine, device)
    no_offload = setup.no_offload
    workers = meter.workers if engine.device else source.workers
    here = f"{workers} worker{'s' * (workers > 1)}" if workers else "caller"
    is_unseen = source.is_by_sample and not can_try and not meter.batches
    rows = [("read", here, source.description + "; its transforms show after the first batch" * is_unseen)]
    if options.cache is not None:
        cache = parts.cache if parts else None
        held, folder = (cache.description, cache.index.folder) if isinstance(cache, ImageCache) else ("", "")
        rows.append(("cache", "host" if cache and cache.on_host and not folder else options.cache.where, held))
    decoder, how = decoder_of(stats, not no_offload)
    if stats.decoders or stats.transforms:
        rows.append(("decode", str(device) if decoder == "gpu" else here, f"{decoder}: {how}"))
    moved, on_cpu = offloaded(stats.transforms), reasons(stats.transforms, CPU, HELD)
    gpu, why_here = _gpu_for_images(engine, setup, device)
    backend = parts.runner.backend_name if parts and parts.runner else "Triton"
    rows += transform_rows(stats.transforms, here, gpu or here, backend if gpu else "native code" + why_here)
    could_move = source.why_nothing_moves() or (source.is_by_sample and stats.samples)
    if could_move and not stats.transforms and not no_offload:
        rows.append(("offload", "none", reason_for(source, stats)))
    if options.batch_transform is not None:
        rows.append(("batch_transform", str(device), ""))
    return Plan(moved, on_cpu, decoder, rows)


def _gpu_for_images(engine: Engine, setup: ImageSetup, device: torch.device) -> tuple[str, str]:
    """Or "", and then perhaps a clause that says why not."""
    follower = engine.follower
    if follower is None or engine.device is None:
        return "" if setup.in_worker else str(device), ""
    return follower.place, follower.why_on_host and f", since {follower.why_on_host}"


def _busiest(outer: Engine, inners: Sequence[Engine]) -> Engine:
    return max((inner for inner in inners if inner.meter.batches), key=lambda inner: inner.meter.busy, default=outer)


def evidence_of(outer: Engine, inners: Sequence[Engine] = ()) -> Evidence:
    """The waits are those of the caller's loop, and the work is that of whichever engine reads the dataset."""
    engine = _busiest(outer, inners)
    meter, stream, options, loop = engine.meter, engine.stream, engine.options, outer.meter
    stream.settle()
    outer.stream.settle()
    total, seconds = meter.total, max(loop.wall + loop.later_starts, 1e-9)
    waited = outer.stream.times.starved if outer.stream.is_async else loop.waited
    own_code = 0.0 if engine is outer else max(loop.in_next - sum(inner.meter.in_next for inner in inners), 0.0)
    stages = {stage: getattr(total, stage) for stage in ("read", "decode", "transform", "dataset", "collate")}
    is_on_gpu = engine.device is not None and engine.device.type == "cuda"
    in_worker = ""
    if (
        engine.parts
        and engine.device
        and offloaded(total.transforms)
        and not _gpu_for_images(engine, engine.parts.images, engine.device)[0]
    ):
        why = engine.follower.why_on_host if engine.follower else engine.parts.images.warning.rstrip(".")
        in_worker = why or "no CUDA GPU is in use; with one, they move there"
    stuck = reasons(total.transforms, CPU, HELD)
    return Evidence(
        waiting=min((waited + loop.later_starts) / seconds, 1.0),
        starting=loop.later_starts / seconds,
        stages={**stages, "copy": stream.times.copy, "augment": stream.times.augment},
        busy=meter.busy,
        cpu=total.cpu,
        cores_used=total.cpu / (seconds + (loop.first_start or 0)),
        workers=meter.workers,
        cores=_machine.cores(),
        samples=total.samples,
        batches=meter.batches,
        has_images=bool(total.transforms or total.decoders),
        is_gathered=not engine.source.is_by_sample,
        cpu_transforms=held_back(total.transforms) or "; ".join(dict.fromkeys(stuck.values())) or in_worker,
        has_seed=options.seed is not None,
        unseen=engine.unseen,
        is_served=engine is not outer,
        own_code=min(own_code / max(loop.in_next, 1e-9), 1.0),
        out_of_sight=engine.source.description if type(engine.source) is OpaqueSource else "",
        has_cache=options.cache is not None,
        queued=total.queued,
        is_cache_full=engine.parts is not None
        and isinstance(cache := engine.parts.cache, ImageCache)
        and cache.is_full,
        has_read_ahead=total.guesses > 0,
        can_cache=_can_cache(engine),
        can_decode_on_gpu=is_on_gpu and options.decode == "cpu" and "libjpeg-turbo" in total.decoders,
    )


def _can_cache(engine: Engine) -> bool:
    try:
        source_of(engine.loader, dataclasses.replace(engine.options, cache=Cache("host"))).check()
    except ValueError:
        return False
    return has_ring() and not why_cache_is_empty(engine.source, engine.meter.total)


def device_name(device: torch.device | None) -> str:
    return torch.cuda.get_device_name(device) if device is not None and device.type == "cuda" else "the CPU"


def report_of(outer: Engine, inners: Sequence[Engine] = ()) -> Report:
    engine, facts = _busiest(outer, inners), evidence_of(outer, inners)
    meter, work, stream, parts = outer.meter, engine.meter, engine.stream, engine.parts
    seconds = meter.wall + meter.later_starts
    memory = {"ring": sum(ring.bytes for ring in parts.rings) if parts else 0}
    if engine.options.cache is not None:
        memory["cache"] = parts.cache.bytes if parts and parts.cache else 0
    return Report(
        bound="input" if facts.waiting > INPUT_BOUND else "compute",
        wait_share=facts.waiting,
        batches=meter.batches,
        seconds=seconds,
        stages=facts.stages,
        workers=work.workers,
        worker_busy=min(work.busy / (work.workers * (seconds + (meter.first_start or 0)) or float("inf")), 1.0),
        epoch_starts=list(meter.epoch_starts),
        memory=memory,
        failed=work.failed,
        failures=dict(work.failures),
        restarts=work.restarts,
        advice=causes(facts)[:2],
        device=device_name(outer.device),
        file_wait=work.total.blocked,
        guesses=work.total.guesses,
        right_guesses=work.total.right_guesses,
        _spans=lambda: work.spans() + stream.spans(),
    )
