# MOVED
# ruff: noqa
from rlx.config.settings import (
    Count,
    Fraction,
    Integer,
    NonNegative,
    Number,
    Positive,
    PositiveCount,
    defaults,
    describe,
    flatten,
    matching,
    merged,
    section,
    setting,
    validate,
    validator,
)
