"""Schedules: functions of the progress that remains, which falls from 1 to 0 as in SB3."""

import inspect
import math
from collections.abc import Callable
from numbers import Real

from stable_baselines3.common.utils import LinearSchedule

from rlx.config.hyperparameters import split_schedule
from rlx.errors import InputError
from rlx.system.imports import import_object

Schedule = Callable[[float], float]


def make_schedule(text: str, key: str) -> Schedule:
    """The schedule that `lin_NUMBER`, `cos_NUMBER` or an import path stands for."""
    parts = split_schedule(text)
    if parts is None:
        return _checked(import_object(text, key), f"{key}={text}")
    shape, start = parts
    if shape == "lin_":
        return LinearSchedule(start, 0.0, 1.0)
    # A lambda goes into model.zip whole, so that it loads without rlx.
    return lambda remaining: start * (1 - math.cos(math.pi * max(remaining, 0.0))) / 2


def _checked(function: Schedule, setting: str) -> Schedule:
    remedy = "A schedule takes the progress that remains, from 1 to 0, and returns a number."
    try:
        inspect.signature(function).bind(1.0)
    except TypeError as error:
        raise InputError(f"{setting} is no schedule: {error}. {remedy}") from None
    value = function(1.0)
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{setting} gives {value!r} at the start. {remedy}")
    return function
