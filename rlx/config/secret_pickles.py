# MOVED
# ruff: noqa
from rlx.config.secrets import pickle_without_secrets as dumps, unpickle_with_secrets as loads
