# MOVED
# ruff: noqa
from rlx.envs.adaptation import SMALLEST_IMAGE, is_large_image, ObservationAdapter
