"""Whether reading ahead helps, from how long the samples and the threads wait."""

from __future__ import annotations

from dataclasses import dataclass, field

SLOW = 2e-4  # Seconds of waiting a sample, from which reading ahead can gain more than it costs.
_JUDGED_SAMPLES, _MOST_UNJUDGED = 64, 512
_FEWEST_CONTROLS, _MOST_CONTROLS = 16, 48


@dataclass
class _Waits:
    samples: int = 0
    seconds: float = 0.0

    def add(self, samples: int, seconds: float) -> None:
        self.samples, self.seconds = self.samples + samples, self.seconds + seconds

    @property
    def mean(self) -> float:
        return self.seconds / max(self.samples, 1)


@dataclass
class _Stretch:
    """The samples since the last verdict, and the threads' counts before them."""

    fetched: int = 0
    fetching: float = 0.0
    samples: int = 0
    wait: float = 0.0
    aided: _Waits = field(default_factory=_Waits)
    unaided: _Waits = field(default_factory=_Waits)


class Verdict:
    """Some storage keeps nothing, so that the dataset waits all over again. Only samples that get no help can tell."""

    def __init__(self, first_wait: float) -> None:
        self.wants_controls = False  # Whether some samples are to be left alone, for comparison.
        self.has_waited = False  # In the last stretch.
        self._first_wait = first_wait  # It may be far off, being that of a single sample.
        self._stretch = _Stretch()
        self._aided, self._controls = _Waits(), _Waits()

    def add(self, samples: int, wait: float, *, has_files: bool, is_aided: bool) -> None:
        stretch = self._stretch
        stretch.samples += samples
        stretch.wait += wait
        if has_files:
            for waits in (stretch.aided, self._aided) if is_aided else (stretch.unaided, self._controls):
                waits.add(samples, wait)

    def goes_on(self, fetched: int, fetching: float) -> bool:
        """With how many files the threads have had so far, and how long they waited for them."""
        stretch = self._stretch
        files, has_guesses = fetched - stretch.fetched, 2 * stretch.aided.samples >= stretch.samples
        is_early = has_guesses and files < _JUDGED_SAMPLES / 2  # The threads may have had these in the last stretch.
        if stretch.samples < (_MOST_UNJUDGED if is_early else _JUDGED_SAMPLES):
            return True
        self._stretch = _Stretch(fetched, fetching)
        self.has_waited = stretch.wait > SLOW * stretch.samples
        if not has_guesses:  # What is seen meanwhile serves the next epoch.
            return stretch.unaided.seconds > SLOW * stretch.samples
        a_file = (fetching - stretch.fetching) / max(files, 1)
        if a_file < SLOW / 2:
            return False
        is_clear, controls = stretch.aided.mean < min(self._first_wait, a_file) / 4, self._controls
        self.wants_controls = not is_clear and controls.samples < _MOST_CONTROLS
        is_better = controls.mean - self._aided.mean > min(controls.mean, a_file) / 4
        return is_clear or is_better or controls.samples < _FEWEST_CONTROLS
