"""Leaving a run's folder in order, and saying how the run ended."""

import logging
import shlex
import textwrap

from tqdm import tqdm

from rlx.analysis.text import CUT
from rlx.config.hyperparameters import split_schedule
from rlx.config.schema import TrainConfig, parse_config
from rlx.config.validation import defaults
from rlx.errors import DivergedError, EnvironmentFault
from rlx.launch.repair import restore_record
from rlx.runs.checkpoints import (
    best_checkpoint,
    commit_staged,
    list_checkpoints,
    prune,
    publish_policy,
)
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.recent import read_recent
from rlx.runs.record import RunRecord, RunState, read_record, update_record
from rlx.runs.recovery import last_evaluation, progress_on_disk
from rlx.system.console import print_result, short_path
from rlx.training.stopwatch import describe_time_spent

log = logging.getLogger(__name__)


def end_run(run: RunFolder, config: TrainConfig, code: int) -> int:
    """Commit the last checkpoint, publish the policy and record the end. Returns the exit code."""
    try:
        commit_staged(run)
        prune(run, config.checkpoint.keep, [])
        publish_policy(run)
    except OSError as error:
        log.error("Could not finish writing %s: %s. Free some space, then resume.", run.path, error)
        code = 1
    try:
        record = _record_end(run, code)
    except OSError as error:
        log.error("Could not update %s: %s", run.record_file, error.strerror)
        print_result(f"Continue with: {resume_command(run)}")
        return code or 1
    message = _summary(run, record)
    log.info("%s", message, extra={"file_only": True})
    if record.state != "paused":
        _draw_curve(run)
    print_result(message)
    return code


def resume_command(folder: RunFolder | SweepFolder) -> str:
    """The command that continues a run or a sweep."""
    return f"rlx resume {shlex.quote(short_path(folder.path))}"


def _record_end(run: RunFolder, code: int) -> RunRecord:
    state = RunState("finished" if code == 0 else "interrupted" if code > 128 else "failed")
    restore_record(run)
    record = read_record(run)
    progress = progress_on_disk(run, record)
    is_short = progress["timesteps"] < record.total_timesteps and not record.finish_reason
    if code == 0 and record.pause_at and is_short:
        state = RunState.PAUSED
    return update_record(run, state=state, pause_at=record.pause_at if code else None, **progress)


def _draw_curve(run: RunFolder) -> None:
    try:
        from rlx.analysis.plot.run_curve import save_run_curve

        save_run_curve(run)
    except Exception as error:
        log.warning("Could not draw %s: %s. `rlx plot` can try again.", run.curve.name, error)


def _summary(run: RunFolder, record: RunRecord) -> str:
    folder = shlex.quote(short_path(run.path))
    steps = f"{record.timesteps:,}"
    if record.state != "finished":
        saved = f"saved at {steps} of {record.total_timesteps:,} steps"
        if not list_checkpoints(run):
            saved = "nothing was saved yet"
        return f"{record.state.capitalize()}; {saved}.\n{_way_forward(run, record)}"
    since = f" since step {record.scored_after:,}" if record.scored_after else ""
    score = f"no episode has ended{since or ' yet'}"
    if record.score is not None:
        count = len(read_recent(run, record.scored_after).latest)
        score = f"{record.score:.2f} (mean of the last {count} episodes{since})"
    if evaluation := last_evaluation(run, record):
        score += f"; evaluation {evaluation.mean:.2f}"
        if evaluation.capped:
            score += f" ({evaluation.capped} of {evaluation.episodes} episodes {CUT})"
    rates = {"training": record.success_rate, "evaluation": record.evaluation_success_rate}
    success = ", ".join(f"{rate:.0%} in {name}" for name, rate in rates.items() if rate is not None)
    score += f"\nSuccess: {success}" if success else ""
    reason = f", because {record.finish_reason}" if record.finish_reason else ""
    took = f"{tqdm.format_interval(record.elapsed)} ({record.steps_per_second or 0:,.0f} steps/s)"
    return "\n".join(
        [
            f"Finished {steps} steps in {took}{reason}.",
            f"Score:  {score}",
            *(
                textwrap.fill(
                    str(each),
                    100,
                    initial_indent="Check:  ",
                    subsequent_indent=" " * 8,
                    break_on_hyphens=False,
                )
                for each in record.diagnoses
            ),
            f"Time:   {describe_time_spent(record.time_spent, record.elapsed)}",
            f"Folder: {short_path(run.path)}",
            f"Next:   rlx plot {folder}",
        ]
    )


def _way_forward(run: RunFolder, record: RunRecord) -> str:
    failures = [each.message for each in record.incidents if each.kind == "failure"]
    if record.state == "failed" and failures and failures[-1].startswith(DivergedError.OPENING):
        # A resume is exact, so it would diverge again at the same step.
        return f"Try a lower learning rate: {_fork_after_divergence(run, record)}"
    will_repeat = record.state == "failed" and failures and EnvironmentFault.REMEDY in failures[-1]
    command = python_resume_call(run, record) if record.python_callbacks else resume_command(run)
    return f"{'Once it is mended, continue' if will_repeat else 'Continue'} with: {command}"


def python_resume_call(run: RunFolder, record: RunRecord) -> str:
    """The call that continues a run whose callbacks were given from Python."""
    callbacks = ", ".join(f"{name}(...)" for name in record.python_callbacks)
    return f"rlx.resume({short_path(run.path)!r}, callbacks=[{callbacks}])"


def _fork_after_divergence(run: RunFolder, record: RunRecord) -> str:
    algo = parse_config(record.config).algo
    usual = defaults(type(algo))["learning_rate"]
    shape, rate = split_schedule(record.config["algo"]["learning_rate"]) or ("", usual)
    # The last weights are finite, but may have grown too far already.
    best = best_checkpoint(run)
    keys = (
        f"checkpoint={best.step if best else 0} algo.learning_rate={shape}{min(rate / 10, usual):g}"
    )
    return f"rlx fork {shlex.quote(short_path(run.path))} {keys}"
