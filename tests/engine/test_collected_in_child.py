"""A forked child may collect garbage before our after-fork hook runs. The parent's epoch is not its to end."""

import subprocess
import sys

PROGRAM = """
import gc, os
os.register_at_fork(after_in_child=gc.collect)  # Registered first, so it runs first.
from torch.utils.data import DataLoader
from prefetch import CudaPrefetcher

def wrapped():
    return CudaPrefetcher(DataLoader(range(8), 2, num_workers=1), "cpu")

gc.disable()
cycle = [iter(wrapped())]
cycle.append(cycle)
next(cycle[0])
del cycle
print([value for batch in wrapped() for value in batch.tolist()])
"""


def test_an_unreachable_epoch_does_not_crash_a_new_worker():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.strip() == str(list(range(8))), done.stderr
    assert "Exception ignored" not in done.stderr
