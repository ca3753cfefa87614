"""Finds a file's pixels in the cache, or decodes the file and puts them there.

A `recipe` is a way of decoding. The keeper adds the decoders' versions and `max_side` to it, since a cache on disk
meets other installs and other settings.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...._opens import absolute, note
from ...._stock_code import StockCode
from ....monitor.stats import BatchStats
from ...model.unhooked import Unhooked
from ..decoding import Decoding
from . import encoded
from .backing import Entry
from .encoded import UNSETTLED, Encoded, key_of
from .formats import NotKept
from .images import Arriving, CachedBatch, Decoded, InCache
from .index import CacheIndex, Name
from .max_side import identity_of

# To be raised when a release would store other pixels or notes for a file. Older entries are then passed over.
_REVISION = 1
_TAKING_PIXELS = StockCode((Image.Image, "tobytes"))  # Which the dataset itself may never call.


class Picture(NamedTuple):
    pixels: np.ndarray  # Height x width x channels.
    orientation: int = 1  # EXIF's.
    notes: bytes = b""


Decode = Callable[[bytes], Picture]
IsValid = Callable[[bytes], bool]  # Whether pixels with these notes may be used and stored.


class Keeper:
    def __init__(self, index: CacheIndex, max_side: int | None, decoding: Decoding) -> None:
        self._index, self._decoding = index, decoding
        self._shrinks, self._max_side = max_side is not None, identity_of(max_side)
        self._recipes: set[bytes] = set()  # Those in use for which a hit opens no file.

    @property
    def stats(self) -> BatchStats:
        return self._decoding.stats

    def _in_full(self, recipe: bytes) -> bytes:
        return b"%d %b %b %b" % (_REVISION, encoded.pillow(), self._max_side, recipe)

    def _name_key(self, recipe: bytes, path: bytes) -> bytes:
        return key_of(self._in_full(recipe + b" at"), path)

    def _path(self, recipe: bytes, path: Any) -> bytes:
        """For a file that the dataset would have opened, and of which only the status may be needed."""
        self._recipes.add(recipe)
        note(name := absolute(path))
        return name

    def _status(self, path: bytes) -> os.stat_result:
        """On slow storage, this is most of what a hit takes."""
        started = time.perf_counter()
        status = os.stat(path)
        self.stats.read += time.perf_counter() - started
        return status

    def has(self, path: str) -> bool:
        """Whether the dataset will probably ask the storage for no more than this file's status."""
        names = (self._index.name(self._name_key(recipe, os.fsencode(path))) for recipe in self._recipes)
        return any(name is not None and _is_current(name, name.signature) for name in names)

    def by_status(self, recipe: bytes, path: Any) -> Encoded | None:
        """None unless it is a regular file. A pipe, for one, can be read only once."""
        status = self._status(path := self._path(recipe, path))
        return encoded.at_path(path, status) if stat.S_ISREG(status.st_mode) else None

    def unchanged(self, recipe: bytes, path: Any) -> tuple[Encoded, int, bytes] | None:
        """The file, its size and its entry's notes, if its status alone shows that the cache has it."""
        name = self._index.name(self._name_key(recipe, path := self._path(recipe, path)))
        if name is None:
            return None
        status = self._status(path)
        file = encoded.at_path(path, status)
        notes = self._index.notes(name.entry) if _is_current(name, file.signature) else None
        return (file, status.st_size, notes) if notes else None

    def deleted(self, recipe: bytes, path: Any, decode: Decode, is_valid: IsValid) -> Decoded | None:
        """No newer pixels have taken the place of those that this job kept. Another run's must not hide the loss."""
        file = Encoded(bytes, path := absolute(path))
        name = None if self._index.folder else self._index.name(self._name_key(recipe, path))
        return name and self._kept(name.entry, lambda: decode(encoded.read_again(file)).pixels, is_valid)

    def batch(self, recipe: bytes, paths: Iterable[str], decode: Decode, is_valid: IsValid) -> CachedBatch | None:
        """The entries that pixels() would use, if that takes no more than a look at each file's status."""
        index, start, entries, files = self._index, self._in_full(recipe + b" at"), [], []
        try:
            for given in paths:
                name = index.name(key_of(start, path := self._path(recipe, given)))
                if name is None or not _is_current(name, encoded.signature_of(self._status(path))):
                    return None
                if name.entry.notes and not ((notes := index.notes(name.entry)) and is_valid(notes)):
                    return None
                index.expect(name.entry)
                entries.append(name.entry)
                files.append((path, name.signature))
        except (OSError, TypeError, ValueError):
            return None
        self.stats.decoders.add("cache")
        return CachedBatch(
            index, entries, lambda at: decode(encoded.read_again(Encoded(bytes, *files[at]))).pixels, self.stats
        )

    def pixels(
        self,
        file: Encoded,
        recipe: bytes,
        decode: Decode,
        size: int | None = None,
        *,
        even_if_full: bool = False,
        also_as: bytes = b"",
        is_valid: IsValid = lambda _: True,
    ) -> Decoded | None:
        """None if the file is damaged, or if the cache neither has nor wants nor shrinks it.

        `size` is that of its pixels, if known. `also_as` is a second recipe under which unchanged() is to find it.
        """
        index, found, entry = self._index, None, None
        name = None if file.path is None else index.name(self._name_key(recipe, file.path))
        if name is not None and name.signature == file.signature != UNSETTLED:
            entry = name.entry
            if entry.height == 0:
                return None
            found = self._kept(entry, lambda: decode(encoded.read_again(file)).pixels, is_valid)
        if found is None:
            is_wanted = index.has_room(size) or self._shrinks
            # A full cache in memory has a name for each file that it has met. One on disk may know it by another.
            if is_wanted or name is not None or file.path is None or (index.folder and index.images):
                found, entry = self._by_bytes(file, recipe, decode, is_valid, decodes=is_wanted or even_if_full)
            self._note(recipe, file, entry, name)
            index.pass_on_warning(self.stats)
        if also_as and file.path is not None:
            self._note(also_as, file, entry, index.name(self._name_key(also_as, file.path)))
        return found

    def _by_bytes(
        self, file: Encoded, recipe: bytes, decode: Decode, is_valid: IsValid, *, decodes: bool
    ) -> tuple[Decoded | None, Entry | None]:
        index, started = self._index, time.perf_counter()
        try:
            data = file.read()
        except (OSError, ValueError):
            return None, None
        self.stats.read += time.perf_counter() - started
        key = key_of(self._in_full(recipe), data)
        entry = index.entry(key)
        if entry is not None and (kept := self._kept(entry, lambda: decode(data).pixels, is_valid)):
            return kept, entry
        if entry.height == 0 if entry is not None else not decodes:
            return None, entry
        try:
            pixels, orientation, notes = self._decoded(decode, data)
        except NotKept:  # Or each epoch would decode it once to find that out, and once more for the dataset.
            return None, index.add_entry(key, (0, 0, 0), 1, b"")
        except Exception:
            return None, None
        entry = index.add_entry(key, pixels.shape, orientation, notes) if is_valid(notes) else None
        found = Decoded(pixels, orientation)
        if entry is not None and index.on_host and index.put(entry, pixels):
            found = InCache(index, entry, lambda: decode(data).pixels, self.stats)
        elif entry is not None and not index.on_host and index.has_room(entry.size):
            found = Arriving(pixels, entry, self.stats)
        found.notes = notes
        return found, entry

    def _note(self, recipe: bytes, file: Encoded, entry: Entry | None, name: Name | None) -> None:
        """`name` is the one that the file has so far."""
        if entry is None or file.path is None:
            return
        if name is None or (name.signature, name.entry.at) != (file.signature, entry.at):
            self._index.add_name(self._name_key(recipe, file.path), file.signature, entry)

    def _decoded(self, decode: Decode, data: bytes) -> Picture:
        if _TAKING_PIXELS.replaced():
            raise RuntimeError("the script has replaced Image.tobytes")
        stats, started, before = self.stats, time.perf_counter(), self.stats.decode
        with Unhooked():
            picture = decode(data)
        if stats.decode == before:
            stats.add_decoding("pillow", started)
        return picture

    def _kept(self, entry: Entry, decode: Callable[[], np.ndarray], is_valid: IsValid) -> Decoded | None:
        notes = self._index.notes(entry) if entry.ready else None
        if notes is None or not is_valid(notes):
            return None
        self._index.expect(entry)
        self.stats.decoders.add("cache")
        found = InCache(self._index, entry, decode, self.stats)
        found.notes = notes
        return found


def _is_current(name: Name, signature: int) -> bool:
    return bool(name.entry.ready) and name.signature == signature != UNSETTLED
