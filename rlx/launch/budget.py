"""Saying what the schedules will do when a resume or a fork has changed the budget."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from rlx.config.hyperparameters import split_schedule
from rlx.runs.history import budget_schedules, may_follow_budget, settings_of
from rlx.runs.record import RunRecord

log = logging.getLogger(__name__)


def explain_new_budget(record: RunRecord, step: int) -> None:
    """Say what follows the budget, if `total_timesteps` changes at `step`."""
    settings, budget = settings_of(record), record.total_timesteps
    changed = {each.key: each.before for each in record.changes or [] if each.step == step}
    if "total_timesteps" not in changed or not may_follow_budget(settings):
        return
    before = changed["total_timesteps"]
    courses = [
        _course(key, settings, min(step / before, 1), min(step / budget, 1), key in changed)
        for key in budget_schedules(settings)
    ]
    log.log(
        logging.WARNING if courses else logging.INFO,
        "The budget changes from %s to %s steps. %s The run is then not the same experiment as one "
        "that had %s from the start, and plots and reports keep the two apart.",
        *(f"{before:,}", f"{budget:,}"),
        " ".join(courses) or "Your subclass or callbacks may follow the budget.",
        f"{budget:,}",
    )


def _course(
    key: str, settings: Mapping[str, Any], was_spent: float, is_spent: float, is_new: bool
) -> str:
    """What one schedule does as the share of the budget that is spent changes."""
    if key == "algo.exploration_fraction":
        first, last = (settings[f"algo.exploration_{end}_eps"] for end in ("initial", "final"))
        name = f"The exploration rate ({key}={settings[key]})"
        was, now, end = (
            first + (last - first) * min(spent / settings[key], 1)
            for spent in (was_spent, is_spent, 1)
        )
    elif parts := split_schedule(settings[key]):
        name, (shape, first) = f"{key}={settings[key]}", parts
        was, now, end = (
            first * (1 - spent if shape == "lin_" else (1 + math.cos(math.pi * spent)) / 2)
            for spent in (was_spent, is_spent, 1)
        )
    else:
        return (
            f"{key}={settings[key]} is told that the progress that remains is {1 - is_spent:.3g}, "
            f"where it was {1 - was_spent:.3g}."
        )
    if math.isclose(was, now) and math.isclose(now, end):
        return f"{name} stays at {now:.3g}, having got there at another pace."
    start = f"starts at {now:.3g}" if is_new else f"jumps from {was:.3g} to {now:.3g}"
    return f"{name} {start}, and then goes to {end:.3g}."
