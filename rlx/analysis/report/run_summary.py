"""What one run achieved, and what a reader should know before trusting it."""

from dataclasses import dataclass, field

import numpy as np

from rlx.analysis.data.loading import Run, why_empty
from rlx.analysis.data.smoothing import smooth
from rlx.analysis.text import printable, score, short_number
from rlx.config.environments import SUCCESS_KEY
from rlx.runs.record import INEXACT_RESUME

_COLLAPSE_SHARE = 0.5
_COLLAPSE_STANDARD_ERRORS = 6
_SMALLEST_COLLAPSE_WINDOW = 5


@dataclass(frozen=True)
class RunSummary:
    """One run's result."""

    name: str
    path: str
    seed: int | None
    state: str | None
    episodes: int
    timesteps: int
    final_score: float | None
    steps_per_second: float | None
    steps_to_target: int | None
    seconds_to_target: float | None
    flags: dict[str, str]  # by kind, such as unfinished, collapsed or damaged
    incidents: list[str]
    command: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    success_rate: float | None = None  # over the same episodes as the score


def summarise_run(run: Run, window: int, target: float | None) -> RunSummary:
    """A run's final score, speed and time to the target."""
    episodes, record = run.episodes, run.folder.record
    timesteps = int(episodes.timesteps[-1]) if len(episodes) else 0
    seconds = float(episodes.walltime.max(initial=0))
    if record and record.timesteps >= timesteps:
        timesteps, seconds = record.timesteps, record.elapsed or seconds
    scores = smooth(episodes.reward, window)
    reached = None if target is None else first_reaching(scores, target, window)
    incidents = [
        printable(f"{each.kind} at step {each.step}: {each.message}")
        for each in (record.incidents if record else [])
    ]
    return RunSummary(
        name=run.name,
        path=printable(run.folder.path),
        seed=run.settings.get("seed"),
        state=run.state,
        episodes=len(episodes),
        timesteps=timesteps,
        final_score=float(scores[-1]) if len(scores) and np.isfinite(scores[-1]) else None,
        steps_per_second=timesteps / seconds if seconds > 1e-6 else None,
        steps_to_target=None if reached is None else int(episodes.timesteps[reached]),
        seconds_to_target=None if reached is None else float(episodes.walltime[reached]),
        flags=_flags(run, timesteps, window),
        incidents=incidents + run.problems,
        command=record.command if record else None,
        versions=record.versions if record else {},
        git_commit=record.git_commit if record else None,
        success_rate=_success_rate(run, window),
    )


def _success_rate(run: Run, window: int) -> float | None:
    if SUCCESS_KEY not in run.episodes.extras or not len(run.episodes):
        return None
    # An episode without the key has not succeeded.
    return float(np.mean(np.nan_to_num(run.episodes.extra_numbers(SUCCESS_KEY)[-window:]) != 0))


def first_reaching(scores: np.ndarray, target: float, window: int) -> int | None:
    """The first episode whose trailing mean reaches the target; a lucky start does not count."""
    start = max(0, min(window, len(scores)) - 1)
    # A mean of equal returns can come out a rounding error below them.
    hits = np.flatnonzero(scores[start:] >= target - 1e-12 * abs(target))
    return start + int(hits[0]) if len(hits) else None


def collapse(rewards: np.ndarray, window: int) -> tuple[float, float] | None:
    """The peak and the final score, if the run gave back over half its gain, beyond noise."""
    window = min(window, len(rewards) // 5)
    if window < _SMALLEST_COLLAPSE_WINDOW:
        return None
    scores = smooth(rewards, window)[window - 1 :]
    peak = int(scores.argmax())
    with np.errstate(over="ignore", invalid="ignore"):
        gain, loss = scores[peak] - scores[: peak + 1].min(), scores[peak] - scores[-1]
        # Differences of neighbours measure the noise without counting the trend.
        spread = max(np.diff(part).std() for part in (rewards[peak:][:window], rewards[-window:]))
        noise = _COLLAPSE_STANDARD_ERRORS * spread / np.sqrt(2 * window)
    is_real = loss > max(_COLLAPSE_SHARE * gain, noise, 1e-9 * abs(scores[peak]))
    return (float(scores[peak]), float(scores[-1])) if is_real else None


def _flags(run: Run, timesteps: int, window: int) -> dict[str, str]:
    flags = {}
    record, count = run.folder.record, len(run.episodes)
    if record and run.state != "finished":
        progress = f"{short_number(timesteps)} of {short_number(record.total_timesteps)} steps"
        flags["unfinished"] = f"unfinished: {run.state} at {progress}"
    if not count:
        flags["no_episodes"] = f"no score: {why_empty(run)}"
    elif count < window:
        flags["few_episodes"] = f"fewer than {window} episodes, so all of training is in the score"
    if fall := collapse(run.episodes.reward, window):
        flags["collapsed"] = f"collapsed from a peak of {score(fall[0])} to {score(fall[1])}"
    if run.problems:
        flags["damaged"] = "part of its logs is lost or could not be read"
    inexact = [each for each in (record.incidents if record else []) if each.kind == INEXACT_RESUME]
    if inexact:
        why = inexact[0].message.removeprefix("This resume is ").rstrip(".")
        more = f" (and {len(inexact) - 1} more in its run.json)" * (len(inexact) > 1)
        flags["inexact_resume"] = printable(
            f"the resume at step {inexact[0].step:,} was {why}{more}"
        )
    if run.assumption and run.assumption.is_guess:
        flags["assumed_units"] = printable(run.assumption.message.rstrip("."))
    return flags
