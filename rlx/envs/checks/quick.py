# MOVED
# ruff: noqa
from rlx.envs.quick_check import (
    Findings,
    examine,
    forget_findings,
    quick_check,
    trial_backend,
    with_success_column,
    is_deterministic as repeats_itself,
    initial_state as first_state,
)
