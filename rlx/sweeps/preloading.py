"""The slow imports and set-up that every job needs. The fork server imports this module once.

Nothing here may import the user's modules, which each job imports afresh, or start CUDA.
"""

import importlib

from rlx.config.schema import all_sections
from rlx.config.settings import validator
from rlx.runs.history import library_versions

for module in (
    "rlx.sweeps.grid",
    "rlx.launch.rank",
    "rlx.envs.families.gym",
    "rlx.analysis.diagnosis",
    "rlx.analysis.plot.command",
    "rlx.analysis.plot.figure",
    "torch._dynamo",  # torch imports this for the first optimiser
    "sb3_contrib",
    "scipy.special",
):
    importlib.import_module(module)
for _, section in all_sections():
    validator(section)
library_versions()
