"""What a run tells its user when it starts, resumes and ends."""

import logging
import math
import shlex
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rlx.analysis.text import CUT, counted
from rlx.config.algorithms import algorithm_of, split_schedule
from rlx.config.recipes import default_entry
from rlx.config.schema import NormalizeConfig, TrainConfig, traits_of
from rlx.config.secrets import masked
from rlx.config.settings import defaults, flatten
from rlx.config.words import as_word
from rlx.envs.adaptation import Adaptation
from rlx.envs.quick_check import quick_check
from rlx.runs.checkpoints import Checkpoint, best_checkpoint, list_checkpoints
from rlx.runs.final_scores import Comparison, Estimate, lacks_final_scores, read_final_scores
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.history import BETA_KEY, budget_schedules, may_follow_budget, settings_of
from rlx.runs.logs import read_recent
from rlx.runs.record import IncidentCause, RunRecord, RunState
from rlx.runs.recovery import last_evaluation
from rlx.runs.run import Run
from rlx.system.console import short_path

log = logging.getLogger(__name__)


# At the start


def log_opening(config: TrainConfig) -> None:
    """Log a new run's first lines: whose values it uses, and what rlx made of its environment."""
    from rlx.algorithms.arguments import explain_policy

    env, algo = config.env, config.algo
    log.info("%s on %s, with %s.", algo.label or algo.name, env.name, _source_of_values(config))
    log.info("Settings: %s", " ".join(_chosen_settings(config)))
    observations, _, trial = quick_check(env, config.hardware)
    if trial.recipe and (notes := Adaptation(**trial.recipe).notes):
        log.info("Adapted for SB3: %s.", "; ".join(" ".join(note.split()) for note in notes))
    if reason := explain_policy(algo, observations):
        log.info("%s", reason)
    for warning in trial.warnings:
        log.warning("%s", warning)
    if trial.has_masks and not algorithm_of(algo).masked:
        log.warning(
            "%s has action_masks(), which %s ignores, so it will get actions that are masked. "
            "%s keeps to them.",
            env.name,
            algo.name,
            "algo.use_masks=true" if hasattr(algo, "use_masks") else "algo=maskable_ppo",
        )
    if unseen := [key for key in env.info_sums if trial.steps and key not in trial.info_keys]:
        log.warning(
            "env.info_sums: info had no %s in %s trial steps, and an absent key counts as 0. "
            "It had: %s.",
            ", ".join(unseen),
            trial.steps,
            ", ".join(sorted(trial.info_keys)) or "no keys",
        )


def _source_of_values(config: TrainConfig) -> str:
    if config.tuned_by:
        return f"values from {config.tuned_by}"
    owner = "rlx" if default_entry(config.recipe, config.algo.name) else "SB3"
    return f"{owner}'s defaults" + ("" if config.recipe == "sb3" else ": there is no entry for it")


def _chosen_settings(config: TrainConfig) -> list[str]:
    """Return the words for the budget, and for each key of the learning that is not its default."""
    values = config.to_dict()
    usual = flatten({"algo": defaults(type(config.algo)), "normalize": defaults(NormalizeConfig)})
    learning = flatten({"algo": values["algo"], "normalize": values["normalize"]})
    shown = {"total_timesteps": config.total_timesteps, "n_envs": config.n_envs} | {
        key: value
        for key, value in learning.items()
        if value != usual.get(key) and key != "algo.name" and not traits_of(key).is_note
    }
    return [f"{key}={as_word(value)}" for key, value in flatten(masked(shown)).items()]


def log_ranks(config: TrainConfig) -> None:
    """Log how several ranks share their gradients."""
    mode = "in step"
    if config.gradients_per_update != "all":
        mode = f"with a server that updates on {config.gradients_per_update} gradient(s)"
    log.info("Starting %s ranks, %s.", config.hardware.world_size, mode)


# At a resume


def resuming(run: Run, checkpoint: Checkpoint | None, newest_step: int, aside: Path | None) -> str:
    """Say where a run goes on from, and in which folder its later logs were set `aside`."""
    if checkpoint:
        message = f"Resuming from the checkpoint at {checkpoint.step:,} steps."
        if checkpoint.step != newest_step:
            message += f" The one at {newest_step:,} was damaged."
    elif run.record.state is not RunState.RUNNING and run.record.timesteps:
        message = "This run's checkpoints and its model.zip are gone, so it starts over."
    else:
        message = "This run was stopped before its first checkpoint, so it starts over."
    if aside:
        message += f" What it had logged since is set aside in {aside.relative_to(run.path)}."
    return message


def already_finished(run: Run) -> str:
    """Say that a run has nothing left to train, and how to train it further."""
    folder, record = short_path(run.path), run.record
    if record.finish_reason:
        return (
            f"{folder} has finished at {record.timesteps:,} steps, because "
            f"{record.finish_reason}. To train on, change the stop keys or total_timesteps."
        )
    return (
        f"{folder} has finished its {record.timesteps:,} steps. "
        "To train on, add a larger total_timesteps=N."
    )


def callbacks_needed(run: Run, *, from_python: bool) -> str:
    """Say that a run whose callbacks came from Python cannot resume without them."""
    call = python_resume_call(run)
    if from_python:
        return (
            f"This run had callbacks. Give them again, {call}, "
            "or go on without them by passing callbacks=[]."
        )
    return f"This run's callbacks were given from Python, so it goes on from there: {call}"


def log_new_budget(record: RunRecord, step: int) -> None:
    """If `total_timesteps` changes at `step`, log what that does to the schedules."""
    settings, budget = settings_of(record), record.total_timesteps
    changed = {change.key: change.before for change in record.changes if change.step == step}
    if "total_timesteps" not in changed or not may_follow_budget(settings):
        return
    old_budget = changed["total_timesteps"]
    progress = min(step / old_budget, 1), min(step / budget, 1)
    effects = [
        _effect_on_schedule(key, settings, *progress, is_new=key in changed)
        for key in budget_schedules(settings)
    ]
    effect = " ".join(effects) or "Your subclass or callbacks may follow the budget."
    message = (
        f"The budget changes from {old_budget:,} to {budget:,} steps. {effect} The run is then "
        f"not the same experiment as one that had {budget:,} from the start, and plots and reports "
        "keep the two apart."
    )
    log.log(logging.WARNING if effects else logging.INFO, "%s", message)


def _effect_on_schedule(
    key: str, settings: Mapping[str, Any], old_progress: float, progress: float, *, is_new: bool
) -> str:
    """Describe how a schedule moves when the spent fraction of the budget changes."""
    if key == BETA_KEY:
        return (
            f"The beta of prioritised replay is {progress:.0%} of its way up to 1, "
            f"where it was {old_progress:.0%}."
        )
    name, points = f"{key}={settings[key]}", (old_progress, progress, 1)
    if key == "algo.exploration_fraction":
        first, last = (settings[f"algo.exploration_{end}_eps"] for end in ("initial", "final"))
        name = f"The exploration rate ({name})"
        before, now, end = (first + (last - first) * min(p / settings[key], 1) for p in points)
    elif schedule := split_schedule(settings[key]):
        shape, first = schedule
        factors = (1 - p if shape == "lin_" else (1 + math.cos(math.pi * p)) / 2 for p in points)
        before, now, end = (first * factor for factor in factors)
    else:  # a function of the user's
        return (
            f"{name} is told that the progress that remains is {1 - progress:.3g}, "
            f"where it was {1 - old_progress:.3g}."
        )
    if math.isclose(before, now) and math.isclose(now, end):
        return f"{name} stays at {now:.3g}, having got there at another pace."
    start = f"starts at {now:.3g}" if is_new else f"jumps from {before:.3g} to {now:.3g}"
    return f"{name} {start}, and then goes to {end:.3g}."


# At the end


def summary(run: Run) -> str:
    """Say how a run ended, and what to do next."""
    record = run.record
    if record.state is not RunState.FINISHED:
        saved = f"saved at {record.timesteps:,} of {record.total_timesteps:,} steps"
        if not list_checkpoints(run):
            saved = "nothing was saved yet"
        return f"{record.state.capitalize()}; {saved}.\n{_how_to_continue(run)}"
    reason = f", because {record.finish_reason}" if record.finish_reason else ""
    took = f"{tqdm.format_interval(record.elapsed)} ({record.steps_per_second or 0:,.0f} steps/s)"
    lines = [f"Finished {record.timesteps:,} steps in {took}{reason}.", f"Score:  {_score(run)}"]
    if record.demo_steps:
        source = run.config.demos.source_name
        lines.insert(1, f"Demos:  {record.demo_steps:,} more steps, from {source}")
    rates = {"training": record.success_rate, "evaluation": record.evaluation_success_rate}
    if known := [f"{rate:.0%} in {name}" for name, rate in rates.items() if rate is not None]:
        lines.append(f"Success: {', '.join(known)}")
    lines += final_score_lines(run)
    for diagnosis in record.diagnoses:
        text = f"Check:  {diagnosis}"
        lines.append(textwrap.fill(text, 100, subsequent_indent=" " * 8, break_on_hyphens=False))
    lines.append(f"Time:   {_time_shares(record)}")
    lines.append(f"Folder: {short_path(run.path)}")
    lines.append(f"Next:   rlx plot {shlex.quote(short_path(run.path))}")
    return "\n".join(lines)


def _score(run: Run) -> str:
    record = run.record
    since = f" since step {record.scored_after:,}" if record.scored_after else ""
    if record.score is None:
        text = f"no episode has ended{since or ' yet'}"
    else:
        count = len(read_recent(run, record.scored_after).latest)
        text = f"{record.score:.2f} (mean of the last {count} episodes{since})"
    if evaluation := last_evaluation(run):
        text += f"; evaluation {evaluation.mean:.2f}"
        if evaluation.capped:
            text += f" ({evaluation.capped} of {evaluation.episodes} episodes {CUT})"
    return text


def final_score_lines(run: Run) -> list[str]:
    """Say whether a finished run beats its baselines, and what it scores on its held-out test."""
    scores, lines = read_final_scores(run), []
    if scores.evaluation:
        lines += _labelled("Versus:", _verdicts(scores.evaluation))
    if test := scores.test:
        count, cut = len(test.policy.returns), test.policy.capped
        text = f"{_with_interval(test.policy.estimate)} over {counted(count, 'episode')}"
        text += f" ({cut} {CUT})" if cut else ""
        chosen = "the final policy"
        if test.step != run.record.timesteps:
            chosen = f"checkpoint=best at {test.step:,} steps"
        lines += _labelled("Test:", [f"{text}, for {chosen}", *_verdicts(test)])
    if lacks_final_scores(run, run.config):
        lines.append(f"A baseline or the test has no score. To add it: {resume_command(run)}")
    return lines


def _verdicts(comparison: Comparison) -> list[str]:
    lines = []
    for name, baseline in comparison.baselines.items():
        difference = comparison.difference(name)
        cut = f", {baseline.capped} {CUT}" if baseline.capped else ""
        lines.append(
            f"{difference.verdict} {name} ({baseline.mean:.2f}{cut}): "
            f"difference {_with_interval(difference, '+')}"
        )
    return lines


def _with_interval(estimate: Estimate, sign: str = "") -> str:
    mean, low, high = (f"{value:{sign}.2f}" for value in estimate)
    return mean if math.isnan(estimate.low) else f"{mean} (95% interval {low} to {high})"


def _labelled(label: str, texts: list[str]) -> list[str]:
    return [f"{'' if number else label:8}{text}" for number, text in enumerate(texts)]


def _time_shares(record: RunRecord) -> str:
    """List each activity's percentage of the training time, largest first."""
    seconds = dict(record.time_spent)
    if (other := record.elapsed - sum(seconds.values())) > 0.01 * record.elapsed:
        seconds["other"] = other
    total = sum(seconds.values()) or 1.0
    largest_first = sorted(seconds.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {spent / total:.0%}" for name, spent in largest_first if spent)


def _how_to_continue(run: Run) -> str:
    failure = run.record.last_failure if run.record.state is RunState.FAILED else None
    cause = failure.cause if failure else None
    if cause is IncidentCause.DIVERGED:
        # A resume is exact, so it would diverge again at the same step.
        return f"Try a lower learning rate: {_fork_after_divergence(run)}"
    command = python_resume_call(run) if run.record.python_callbacks else resume_command(run)
    if cause is IncidentCause.ENVIRONMENT:
        return f"Once it is mended, continue with: {command}"
    return f"Continue with: {command}"


def resume_command(folder: RunFolder | SweepFolder) -> str:
    """Return the command that continues a run or a sweep."""
    return f"rlx resume {shlex.quote(short_path(folder.path))}"


def python_resume_call(run: Run) -> str:
    """Return the call that continues a run whose callbacks were given from Python."""
    callbacks = ", ".join(f"{name}(...)" for name in run.record.python_callbacks)
    return f"rlx.resume({short_path(run.path)!r}, callbacks=[{callbacks}])"


def _fork_after_divergence(run: Run) -> str:
    default_rate = defaults(type(run.config.algo))["learning_rate"]
    shape, rate = split_schedule(run.record.config["algo"]["learning_rate"]) or ("", default_rate)
    # The last weights are finite, but they may have grown too far already.
    best = best_checkpoint(run)
    return (
        f"rlx fork {shlex.quote(short_path(run.path))} checkpoint={best.step if best else 0} "
        f"algo.learning_rate={shape}{min(rate / 10, default_rate):g}"
    )
