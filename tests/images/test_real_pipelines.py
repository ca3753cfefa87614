"""In pipelines shaped like popular training code, all the image work moves and the batches stay the same."""

import pytest
from helpers import STD, Bound, assert_same, epochs_of, generator_states
from real_pipelines import PIPELINES
from torch.utils._pytree import tree_leaves

from prefetch import CudaPrefetcher
from prefetch.images.sources.jpeg import has_window_decoder

pytestmark = pytest.mark.filterwarnings("error:cuda-prefetch.*(must run|transformed) on the CPU")


@pytest.mark.parametrize("name", PIPELINES)
def test_everything_moves(name, folder, tmp_path):
    make = PIPELINES[name]
    if make.needs:
        pytest.importorskip(make.needs)
    loader = make(folder, tmp_path, lambda size: size // 12, batch_size=12)
    want, want_states = epochs_of(loader), generator_states()
    with CudaPrefetcher(loader, "cpu", offload=True) as prefetcher:
        got = epochs_of(prefetcher)
        assert generator_states() == want_states
        plan = prefetcher.plan()
    assert plan.offloaded
    assert not plan.on_cpu
    assert plan.decoder == ("libjpeg-turbo" if has_window_decoder() else "pillow")
    if make.levels is not None:
        assert_same(got, want, levels=make.levels)
    else:
        bound = Bound(1, 1 / 255 / min(STD), outliers=True)
        assert not any(bound.problem(*pair) for pair in zip(tree_leaves(got), tree_leaves(want), strict=True))
