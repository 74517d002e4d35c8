# MOVED
# ruff: noqa
from rlx.config.sources import read_yaml
