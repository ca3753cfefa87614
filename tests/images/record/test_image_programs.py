"""Whatever a dataset does with its images, wrapping the loader changes no batch."""

import itertools

import pytest
import torch
from helpers import assert_matches_unwrapped, picture
from image_programs import COLLATES, OPENERS, STEPS, Program, check, write_files
from torch.utils.data import DataLoader
from torchvision.transforms import functional as F1
from torchvision.transforms.v2 import functional as F2

from prefetch.images.record import hooks
from prefetch.images.record.torchvision.hooks import FUNCTIONALS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("programs"))


def alone(name, seed=0):
    return Program(
        "plain", "with", (("to_tensor", 0, False, 0),) * (name == "Normalize in place") + ((name, 0, False, seed),)
    )


@pytest.mark.parametrize("name", [name for name, step in STEPS.items() if step.moves])
def test_a_step_that_can_be_recorded_moves(root, name):
    for seed in range(3):
        plan = check(alone(name, seed), root, witness=False, offload=True)
        assert plan.offloaded
        assert not plan.on_cpu


@pytest.mark.parametrize("name", ["view", "view of a stack", "change a clone"])
@pytest.mark.parametrize("file", ["plain", "grey"])
def test_a_computed_copy_has_its_own_strides(root, name, file):
    for seed in range(3):
        assert check(
            Program(file, "path", (("pil_to_tensor", 0, False, 0), (name, 0, False, seed))), root, offload=True
        )


@pytest.mark.parametrize("first", ["to_tensor", "pil_to_tensor"])
def test_a_call_that_returns_its_input_shares_its_shape_too(root, first):
    for seed in range(6):
        steps = ((first, 0, False, 0), ("contiguous", 0, True, seed), ("unsqueeze_", 1, False, 0))
        assert check(Program("plain", "path", steps), root, offload=True)


def test_the_programs_reach_every_hook(root, monkeypatch):
    reached = set()

    def noting(hook):
        def handler(*args, **kwargs):
            reached.add(hook.name)
            return hook.handler(*args, **kwargs)

        return handler

    # The functionals share one handler, and test_ops.py goes through all of them.
    ours = [
        hook
        for hook in hooks.RECORDING.hooks
        if hook.module.startswith(("PIL", "torch")) and hook.name not in FUNCTIONALS
    ]
    others = [hook for hook in hooks.RECORDING.hooks if hook not in ours]
    monkeypatch.setattr(hooks.RECORDING, "hooks", others + [hook._replace(handler=noting(hook)) for hook in ours])
    for program in [
        *(alone(name) for name in STEPS),
        *(alone("enhance", seed) for seed in range(9)),
        *(Program("plain", opener, ()) for opener in OPENERS),
        *(Program("plain", "with", (("to_tensor", 0, False, 0),), collate) for collate in COLLATES),
    ]:
        assert check(program, root, offload=True)
    assert {hook.name for hook in ours} == reached


def test_a_kept_tv_tensor_keeps_its_class_in_a_later_epoch(root):
    steps = tuple((name, 0, False, 69) for name in ("ToImage", "keep for later epochs", "clone"))
    assert check(Program("plain", "real image", steps, "augment"), root, offload=True) is not None


# Arguments at which a functional may have nothing to do, and so may hand its input back.
_NEUTRAL = {
    **dict.fromkeys(["adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_sharpness"], (1.0,)),
    **dict.fromkeys(
        ["autocontrast", "equalize", "invert", "hflip", "vflip", "rgb_to_grayscale", "grayscale_to_rgb"], ()
    ),
    **{"adjust_hue": (0.0,), "posterize": (8,), "solarize": (1,), "rotate": (0,), "pad": ([0],), "gaussian_blur": (1,)},
    **{"affine": (0, [0, 0], 1.0, [0.0, 0.0]), "normalize": ([0.0], [1.0]), "convert_image_dtype": (torch.uint8,)},
    **{"crop": (0, 0, 2, 2), "center_crop": ([2, 2],), "resize": ([2, 2],), "resized_crop": (0, 0, 2, 2, [2, 2])},
}


@pytest.mark.parametrize("name", _NEUTRAL)
def test_a_functional_shares_its_inputs_memory_where_the_librarys_does(name):
    def sample(version, mode, side, convert):
        image = convert(picture(side, side, mode=mode))
        try:
            result = getattr(version, name)(image, *_NEUTRAL[name])
            result[..., 0, 0] = 1 - int(result[..., 0, 0].flatten()[0] > 0.5)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return image, "refused", F1.to_tensor(picture(3, 3))
        return image, "made", F1.to_tensor(picture(3, 3))

    cases = list(itertools.product([F1, F2], ["RGB", "L"], [2, 5], [F1.pil_to_tensor, F1.to_tensor]))
    loader = DataLoader(cases, len(cases), collate_fn=lambda cases: [sample(*case) for case in cases])
    assert_matches_unwrapped(lambda: loader, offload=True)
