# OLD: this whole module goes when its last user has switched to rlx.config.interpolation.
# ruff: noqa
import re
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.config.interpolation import Interpolator as Resolver  # MOVED
from rlx.config.interpolation import interpolate_stored as resolved_again  # MOVED
from rlx.config.settings import flatten
from rlx.errors import InputError


def keys_from_seed(written: DictConfig) -> dict[str, Any]:
    """`from_seed` for a run from before that note, out of its configuration as Hydra saved it."""
    resolver, as_written = Resolver(written), OmegaConf.to_container(written)
    for key, text in flatten(cast(dict[str, Any], as_written)).items():
        if "${" in str(text) and not key.startswith("hydra."):
            try:
                resolver.values([key])
            except (InputError, OmegaConfBaseException):
                resolver.from_seed |= {key: text} if "seed}" in str(text) else {}
    return resolver.from_seed
