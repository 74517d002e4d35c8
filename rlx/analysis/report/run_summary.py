"""What one run achieved, and what a reader should know before trusting it."""

import typing
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlx.analysis.data.loading import Run, why_empty
from rlx.analysis.data.quantities import Quantities
from rlx.analysis.data.smoothing import smooth
from rlx.analysis.options import ReportOptions, Score
from rlx.analysis.text import CUT, counted, format_score, printable, short_number
from rlx.config.overrides import masked_command
from rlx.runs.record import INEXACT_RESUME, Diagnosis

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
    evaluation: float | None = None  # the last one
    evaluation_success_rate: float | None = None
    format_score: float | None = None  # the one of these four that is ranked
    diagnoses: list[Diagnosis] = field(default_factory=list)
    evaluation_capped: int = 0  # the episodes of that evaluation that eval.max_steps cut
    experiment: str | None = None  # equal for runs that are repeats of one another
    lineage: int | None = None  # equal for runs that share a history


def score_curve(run: Run, kind: Score, window: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which a run had a score of this kind, and those scores.

    A fork that has no score of its own yet has none at all.
    """
    episodes, evaluations = run.episodes, run.evaluations
    if kind in ("train", "success"):
        values = episodes.reward if kind == "train" else episodes.successes
        steps, values = episodes.timesteps, smooth(values, window, restart=run.inherited_episodes)
    else:
        steps, values = (
            evaluations.steps,
            evaluations.mean if kind == "eval" else evaluations.success,
        )
    has_score = len(values) and np.isfinite(values[-1])
    after = run.evaluated_after if kind.startswith("eval") else run.scored_after
    is_inherited = has_score and after and steps[-1] <= after
    return (steps, values) if has_score and not is_inherited else (steps[:0], values[:0])


def has_scores(runs: Sequence[Run], options: ReportOptions) -> bool:
    """Whether any of the runs has a score of the kind that is ranked."""
    return any(len(score_curve(run, options.score, options.window)[0]) for run in runs)


def summarise_run(run: Run, options: ReportOptions) -> RunSummary:
    """A run's final scores, speed and time to the target."""
    episodes, record, window = run.episodes, run.folder.record, options.window
    timesteps = int(episodes.timesteps[-1]) if len(episodes) else 0
    seconds = float(episodes.walltime.max(initial=0))
    if record and record.timesteps >= timesteps:
        timesteps, seconds = record.timesteps, record.elapsed or seconds
    curves = {kind: score_curve(run, kind, window) for kind in typing.get_args(Score)}
    finals = {kind: float(each[-1]) if len(each) else None for kind, (_, each) in curves.items()}
    capped = int(run.evaluations.capped[-1]) if finals["eval"] is not None else 0
    to_target = _to_target(run, *curves[options.score], options)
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
        final_score=finals["train"],
        steps_per_second=timesteps / seconds if seconds > 1e-6 else None,
        steps_to_target=to_target[0],
        seconds_to_target=to_target[1],
        flags=_flags(run, timesteps, window, capped),
        incidents=incidents + run.problems,
        command=masked_command(record.command) if record else None,
        versions=record.versions if record else {},
        git_commit=record.git_commit if record else None,
        success_rate=finals["success"],
        evaluation=finals["eval"],
        evaluation_success_rate=finals["eval_success"],
        score=finals[options.score],
        diagnoses=record.diagnoses if record else [],
        evaluation_capped=capped,
        experiment=run.identity.experiment.id if run.identity else None,
        lineage=run.identity.lineage if run.identity else None,
    )


def _to_target(
    run: Run, steps: np.ndarray, scores: np.ndarray, options: ReportOptions
) -> tuple[int | None, float | None]:
    """The steps and the seconds that a run took to reach the target."""
    episodes, is_evaluated = run.episodes, options.score.startswith("eval")
    window = 1 if is_evaluated else options.window
    if options.target is None:
        return None, None
    # A fork's window starts anew, so it has to fill again.
    inherited = 0 if is_evaluated else run.inherited_episodes
    at = first_reaching(scores[:inherited], options.target, window)
    if (
        at is None
        and (own := first_reaching(scores[inherited:], options.target, window)) is not None
    ):
        at = inherited + own
    if at is None:
        return None, None
    if is_evaluated:
        time = Quantities("walltime")
        return int(steps[at]), float(time.x_of_steps(run, steps[at])) if time.has_x(run) else None
    return int(steps[at]), float(episodes.walltime[at])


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


def _flags(run: Run, timesteps: int, window: int, capped: int) -> dict[str, str]:
    flags = {}
    record, count = run.folder.record, len(run.episodes)
    if record and run.state != "finished":
        progress = f"{short_number(timesteps)} of {short_number(record.total_timesteps)} steps"
        flags["unfinished"] = f"unfinished: {run.state} at {progress}"
    if not count:
        kind = "training score" if len(run.evaluations.steps) else "score"
        flags["no_episodes"] = f"no {kind}: {why_empty(run)}"
    elif run.scored_after and (own := count - run.inherited_episodes) < window:
        since = f"since its settings or code changed, at step {run.scored_after:,}"
        flags["few_episodes"] = (
            f"scored on the {counted(own, 'episode')} {since}"
            if own
            else f"no training score: no episode has ended {since}"
        )
    elif count < window:
        flags["few_episodes"] = f"fewer than {window} episodes, so all of training is in the score"
    if fall := collapse(run.episodes.reward, window):
        flags["collapsed"] = (
            f"collapsed from a peak of {format_score(fall[0])} to {format_score(fall[1])}"
        )
    if capped:
        flags["capped"] = f"its evaluation lacks the rest of {counted(capped, 'episode')} {CUT}"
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
