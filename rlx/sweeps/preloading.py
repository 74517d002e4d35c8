"""What every job would import or build for itself. The fork server does it once, on import.

None of it is the user's, whose modules each job imports afresh, and none of it starts CUDA.
"""

import importlib

from rlx.config.algorithms import ALGORITHM_CONFIGS
from rlx.config.environments import FAMILY_CONFIGS
from rlx.config.schema import SECTIONS, TrainConfig
from rlx.config.validation import validator
from rlx.runs.creation import library_versions

for module in (
    "rlx.sweeps.resuming",
    "rlx.launch.rank",
    "rlx.envs.families.gym",
    "rlx.analysis.diagnosis",
    "rlx.analysis.plot.run_curve",
    "torch._dynamo",  # for the first optimiser
    "sb3_contrib",
    "scipy.special",
):
    importlib.import_module(module)
for section in (
    TrainConfig,
    *SECTIONS.values(),
    *FAMILY_CONFIGS.values(),
    *ALGORITHM_CONFIGS.values(),
):
    validator(section)
library_versions()
