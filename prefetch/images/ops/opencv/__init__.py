"""The ops that follow OpenCV's arithmetic, for albumentations."""

from . import blur, holes, hsv, resize, warp

MODULES = (blur, holes, hsv, resize, warp)
