"""What the simulated GPUs have been asked to do, and what they have found. There is one for the process."""

import os
import sys
import threading
import warnings
from collections import Counter

import torch

DEVICES = 2
_NOT_THE_CALLER = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)


def place():
    """The line that made the call."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_NOT_THE_CALLER) or "/triton/" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Gpu:
    def __init__(self):
        self.pid = os.getpid()
        self.is_on = False
        self.reset()

    def reset(self):
        # What a test may set.
        # Programs run last first. That shows up a kernel that counts on the usual order, and is `settle`'s worst case.
        self.runs_backwards = True
        self.capacity = 16 << 30  # Bytes on each device.
        self.late_polls = 0  # An event says this many times that it is not complete before it says that it is.
        # What a test may read.
        self.faults = []
        self.syncs = []  # The line of each call that would make the host wait for the device.
        self.counts = Counter()  # Calls by name: "launch", "op", "upload", "download", "page-lock", "Event" and so on.
        self.uploaded = self.downloaded = 0  # Bytes.
        self.work = []  # What each Triton launch did; see kernels.py.
        self.threads = set()
        # What torch.cuda keeps.
        self.device = 0
        self.sync_debug_mode = 0
        self.is_initialized = False

    def use(self, call):
        if os.getpid() != self.pid:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        self.is_initialized = True
        self.counts[call] += 1
        self.threads.add(threading.get_ident())

    def index_of(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is not None and index >= DEVICES:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.device if index is None else index

    def note_sync(self):
        self.syncs.append(place())
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == 1:
            file, _, line = self.syncs[-1].rpartition(":")
            warnings.warn_explicit("called a synchronizing CUDA operation", UserWarning, file, int(line))

    def take_faults(self):
        faults, self.faults = list(dict.fromkeys(self.faults)), []
        return faults


gpu = Gpu()
