"""Works out from a few samples how a dataset makes its paths, as in `f"{root}/masks/{stem of names[index]}.png"`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .routes import Holders, Key, Route, holders_of, routes_from

_EXAMPLES = 3
_SHORTEST_SETTING = 3  # A shorter text that all the examples share may be in their paths by chance.
# In CPU seconds: what learning may take at once, at least counts as, and has to start with. It then earns a share.
_LONGEST_TRY, _SHORTEST_TRY, _ALLOWANCE, _SHARE = 0.05, 0.005, 0.15, 0.02

_FORMS: tuple[Callable[[str], str], ...] = (
    lambda text: text,
    lambda text: os.path.splitext(text)[0],
    os.path.basename,
    lambda text: os.path.splitext(os.path.basename(text))[0],
    lambda text: os.path.basename(os.path.dirname(text)),
)


class _Text(NamedTuple):
    route: Route
    form: int
    start: int = 0  # How much is cut from each end.
    end: int = 0

    def of(self, value: Any) -> str:
        text = _FORMS[self.form](value)
        return text[self.start : len(text) - self.end]


class _Number(NamedTuple):
    route: Route
    first: int  # Files are numbered from 0 or from 1.
    digits: int

    def of(self, value: Any) -> str:
        return f"{value + self.first:0{self.digits}d}"


_Piece = _Text | _Number
_Choice = tuple[tuple[str, ...], _Piece]  # With its text in each example.
_Template = tuple[_Piece | str, ...]


class _Example(NamedTuple):
    holders: Holders
    paths: Sequence[str]


def _shared_end(texts: Sequence[str]) -> int:
    """The length of the whole words with which all of these start."""
    return len(re.sub(r"[^\W_]*\Z", "", os.path.commonprefix(texts)))  # noqa: RUF071


def _pieces_of(route: Route, values: Sequence[Any], widths: dict[int, set[int]]) -> Iterator[_Piece]:
    if all(type(value) is str for value in values):
        for form, function in enumerate(_FORMS):
            texts = [*map(function, values)]
            if len(set(texts)) > 1:
                start, end = _shared_end(texts), _shared_end([text[::-1] for text in texts])
                yield from (_Text(route, form, *cut) for cut in ((0, 0), (start, 0), (0, end), (start, end)))
            elif len(texts[0]) >= _SHORTEST_SETTING:
                yield _Text(route, form)
    elif all(type(value) is int for value in values) and len(set(values)) > 1:
        for first in (0, 1):
            yield from (_Number(route, first, digits) for digits in (1, *sorted(widths.get(values[0] + first, ()))))


def _choices(routes: Sequence[Route], examples: Sequence[_Example], deadline: float) -> list[_Choice]:
    """The pieces whose texts occur in each example's paths, the longest first."""
    paths, widths = ["\0".join(example.paths) for example in examples], dict[int, set[int]]()
    for run in re.findall("[0-9]+", paths[0]):
        widths.setdefault(int(run), set()).add(len(run))
    pieces: dict[tuple[str, ...], _Piece] = {}
    for route in routes:
        _check(deadline)
        values = _values_at(route, examples)
        for piece in _pieces_of(route, values, widths) if values else ():
            texts = tuple(map(piece.of, values))
            if all(texts) and all(map(str.__contains__, paths, texts)):
                pieces.setdefault(texts, piece)
    return sorted(pieces.items(), key=lambda item: -sum(map(len, item[0])))


def _check(deadline: float) -> None:
    if time.thread_time() > deadline:
        raise TimeoutError


def _fitted(paths: Sequence[str], choices: Sequence[_Choice], deadline: float) -> _Template | None:
    """One that gives each example's path. Fixed text is tried last."""

    @functools.cache
    def fit(rests: tuple[str, ...]) -> _Template | None:
        _check(deadline)
        if not all(rests):
            return None if any(rests) else ()
        ways: list[tuple[tuple[str, ...], _Piece | str]] = [*choices, ((rests[0][0],) * len(rests), rests[0][0])]
        for texts, part in ways:
            if all(map(str.startswith, rests, texts)):
                after = fit(tuple(map(str.removeprefix, rests, texts)))
                if after and type(part) is str and type(after[0]) is str:
                    return part + after[0], *after[1:]
                if after is not None:
                    return part, *after
        return None

    return fit(tuple(paths))


def _templates_for(examples: Sequence[_Example], deadline: float) -> list[_Template]:
    """For as many of their files as possible in that time. One that every sample opens is in the page cache anyway."""
    shared = set.intersection(*(set(example.paths) for example in examples))
    own = [[path for path in example.paths if path not in shared] for example in examples]
    files, found = list(zip(*own)), dict[int, _Template]()
    with contextlib.suppress(TimeoutError):
        for routes in routes_from(examples[-1].holders) if files else ():
            choices = _choices(routes, examples, deadline)
            for at, paths in enumerate(files):
                if at not in found and (template := _fitted(paths, choices, deadline)):
                    found[at] = template
            if len(found) == len(files):
                break
    return [found[at] for at in sorted(found)]


def _values_at(route: Route, examples: Sequence[_Example]) -> list[Any]:
    try:
        return [route.value(example.holders) for example in examples]
    except Exception:
        return []


def _paths(templates: Sequence[_Template], holders: Holders) -> tuple[str, ...]:
    try:
        return tuple(
            "".join(part if isinstance(part, str) else part.of(part.route.value(holders)) for part in template)
            for template in templates
        )
    except Exception:
        return ()


class _Lesson:
    def __init__(self) -> None:
        self.templates: list[_Template] = []
        self.missed: deque[_Example] = deque(maxlen=_EXAMPLES)

    def learn(self, deadline: float) -> bool:
        """From the last examples that were missed, or from fewer if one of those was odd. Whether it did better."""
        last = self.missed[-1]
        known = len(set(_paths(self.templates, last.holders)).intersection(last.paths))
        for count in range(len(self.missed), 1, -1):
            if len(templates := _templates_for(list(self.missed)[-count:], deadline)) > known:
                self.templates = templates
                return True
        return False


class Templates:
    """The parts of a ConcatDataset that are of one class share theirs, until one has learned its own."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._lessons: dict[object, _Lesson] = {}
        self._allowance, self._earned_at = _ALLOWANCE, time.monotonic()

    def guess(self, index: Key) -> tuple[str, ...]:
        holders = holders_of(self._dataset, index)
        lessons = (self._lessons.get(topic) for topic in _topics(holders))
        return next((_paths(lesson.templates, holders) for lesson in lessons if lesson and lesson.templates), ())

    def correct(self, index: Key, paths: Sequence[str]) -> bool:
        """With the files of a sample that were not all guessed. Whether the guesses have changed."""
        holders, has_changed = holders_of(self._dataset, index), False
        since, self._earned_at = self._earned_at, time.monotonic()
        self._allowance = min(self._allowance + _SHARE * (self._earned_at - since), _ALLOWANCE)
        for topic in _topics(holders):
            lesson = self._lessons.setdefault(topic, _Lesson())
            lesson.missed.append(_Example(holders, paths))
            if len(lesson.missed) > 1 and self._allowance >= _LONGEST_TRY:
                started = time.thread_time()
                try:
                    has_changed |= lesson.learn(started + _LONGEST_TRY)
                finally:
                    self._allowance -= max(time.thread_time() - started, _SHORTEST_TRY)
        return has_changed


def _topics(holders: Holders) -> list[object]:
    datasets = [holder for holder, _ in holders]
    return [tuple(map(id, datasets)), *[tuple(map(id, map(type, datasets)))] * (len(datasets) > 1)]
