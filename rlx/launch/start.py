"""Starting or resuming a run, from the checks to the record of its end.

1. `prepare_new_run` or `prepare_resume` checks the request and returns a `Launch`. Nothing on disk
   changes until every check has passed.
2. `start` submits the launch to SLURM, or calls `train_here`.
3. `train_here` locks the run, rewinds it to its newest intact checkpoint, trains it on one rank or
   on several, and records how it ended.

A new run is stored as "interrupted at step 0". So new runs, resumes, forks, jobs of a sweep and
restarts all take the same path from step 2 on.
"""

import dataclasses
import importlib
import logging
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlx.config.schema import TrainConfig
from rlx.envs.quick_check import with_batched_key, with_success_column
from rlx.envs.vector.pool import FAILURE_MEMORY_STEPS
from rlx.errors import InputError, RlxError
from rlx.launch import checks, creation, messages, repair, slurm
from rlx.launch.caller import Caller, PythonCall
from rlx.launch.node import (
    Node,
    announce_folder,
    folder_before_restart,
    this_node,
    torchrun_shape,
    wait_for_folder,
)
from rlx.launch.supervisor import Supervisor, follow_main_node
from rlx.runs import checkpoints
from rlx.runs.checkpoints import Checkpoint
from rlx.runs.folder import RunFolder
from rlx.runs.history import continued
from rlx.runs.ranks import forget_ranks
from rlx.runs.record import IncidentKind, RunState
from rlx.runs.recovery import progress_on_disk, rewind
from rlx.runs.run import Run
from rlx.system import objects
from rlx.system.children import START_SECONDS, kill_descendants_on_exit
from rlx.system.console import JOB_LABEL_VARIABLE, ignore_broken_pipes, log_to_file, print_result
from rlx.system.resources import cores_are_busy, keep_freed_memory, short_spin_variables
from rlx.system.signals import StopRequest
from rlx.system.user_code import add_to_module_path
from rlx.trackers.mirror import mirror_in_background
from rlx.training.heartbeat import HeartbeatThread

# If the user's code fails within this time and before any update, a new run leaves no folder.
_DISCARD_SECONDS = 120.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Launch:
    """A run that has passed its checks, and the settings under which it is to train."""

    run: Run
    config: TrainConfig
    caller: Caller = dataclasses.field(default_factory=Caller)
    is_new: bool = False  # this process has just created the run
    new_folders: Sequence[Path] = ()  # the folders that it made for the run, innermost first


# 1. Preparing


def prepare_new_run(
    path: Path,
    config: TrainConfig,
    command: str,
    overrides: list[str],
    python: PythonCall | None = None,
) -> Launch:
    """Check that a new run can start, and create its folder.

    `command` and `overrides` are recorded as the user typed them. `python` is None for a command,
    which has called `set_up_process`.
    """
    folder, caller = RunFolder(path.absolute()), python.caller if python else Caller()
    under_torchrun = torchrun_shape() is not None
    if not under_torchrun:
        creation.refuse_if_taken(folder)
    if python:
        python = python.with_registered_env(config)
        config = python.new_config(config)
    config = checks.check_new_run(folder, config, overrides, caller.callbacks)

    if under_torchrun and (existing := _folder_from_torchrun(folder, config)):
        return Launch(Run.open(existing), config, caller)
    code = python.record_fields(config) if python else {}
    record = creation.new_record(config, command, overrides, os.getcwd(), **code)
    if config.hardware.dry_run:
        return Launch(Run(folder.path, record), config, caller)
    new_folders = creation.folders_to_make(folder)
    run = creation.create_run(folder, config, record)
    if under_torchrun:
        announce_folder(run.path)
    return Launch(run, config, caller, is_new=True, new_folders=new_folders)


def _folder_from_torchrun(folder: RunFolder, config: TrainConfig) -> Path | None:
    """Return the run that rank 0 creates, or the one that it had before torchrun restarted it."""
    if this_node(config.hardware).is_main:
        return folder_before_restart(folder.path)
    return wait_for_folder(max(config.hardware.timeout, START_SECONDS))


def prepare_resume(
    path: Path, typed: Mapping[str, str], python: PythonCall | None = None
) -> Launch | None:
    """Check that a run can go on under the keys in `typed`.

    If the run has nothing left to train, repair its files, say so, and return None.
    """
    run = repair.restore_record(RunFolder(path.absolute()))
    config = checks.resumed_config(run, typed)
    if checks.is_complete(run.record, config):
        repair.resume_finished(run, config)
        objects.save(typed, run.objects)  # This restores a lost copy.
        print_result(messages.already_finished(run))
        return None
    if run.record.python_callbacks and (python is None or python.callbacks is None):
        raise InputError(messages.callbacks_needed(run, from_python=python is not None))
    if python is None:
        set_up_process(config)
        checks.check_resumable(run, config)
        objects.save(typed, run.objects)  # A job gets those of its sweep's resume.
        return Launch(run, config)
    config = python.resumed_config(config)
    checks.check_resumable(run, config, python.caller.callbacks)
    creation.save_python_objects(run, config)
    run.update(**python.record_fields(config, run.record))
    return Launch(run, config, python.caller)


def set_up_process(config: TrainConfig) -> None:
    """Set a command's process up for training, for good. Call this before torch is imported."""
    ignore_broken_pipes()
    if "torch" not in sys.modules:
        os.environ.update(thread_variables(config))


def thread_variables(config: TrainConfig, parallel: int = 1) -> dict[str, str]:
    """Return the environment variables to import torch with, for `parallel` runs at a time."""
    if config.hardware.launcher == "slurm":
        return {}
    shares_cores = parallel > 1 or config.video.every or cores_are_busy()
    return short_spin_variables() if shares_cores else {}


# 2. Starting


def start(launch: Launch) -> int:
    """Train a run on this machine, or submit it to SLURM. Return the exit code."""
    run, config = launch.run, launch.config
    if config.hardware.launcher == "slurm":
        submit = slurm.job_script if config.hardware.dry_run else slurm.submit
        print_result(submit(run, config))
        return 0
    if not launch.caller.is_library:
        keep_freed_memory()  # Any earlier, it would keep the buffers of the checks' model too.
    caller = dataclasses.replace(launch.caller, owns_terminal=JOB_LABEL_VARIABLE not in os.environ)
    return train_here(dataclasses.replace(launch, caller=caller), this_node(config.hardware))


# 3. Training


def train_here(launch: Launch, node: Node) -> int:
    """Train this node's ranks of a run, and return the exit code."""
    run, config = launch.run, launch.config
    add_to_module_path(run.record.working_dir)
    add_to_module_path(os.getcwd())
    if not node.is_main:
        with kill_descendants_on_exit(), StopRequest().listening() as stop:
            return follow_main_node(run, config, node, stop)
    with run.lock():
        run.reload()  # Until now, another process could have trained it.
        is_single = config.hardware.world_size == 1
        if is_single:
            # Import torch before a signal means "save and stop": there is nothing to save yet.
            importlib.import_module("rlx.launch.rank")
        stop = StopRequest(may_exit=not launch.caller.is_library)
        with log_to_file(run.log(0)), kill_descendants_on_exit(), stop.listening():
            _begin(run, config)
            stop.on_second_interrupt = lambda: run.update(state=RunState.INTERRUPTED)
            with mirror_in_background(run, run.config, stop):
                if not is_single:
                    return _train_ranks(launch, node, stop)
                code, error = _train_single_rank(launch, stop)
    if error and launch.caller.is_library:
        raise error
    return code


def _begin(run: Run, config: TrainConfig) -> None:
    """Rewind the run to its checkpoint, and record it as running. `run.config` is then final."""
    if not run.monitors.exists() and not checkpoints.list_checkpoints(run):
        messages.log_opening(config)
        config = with_success_column(with_batched_key(config))
    config = checks.with_subclass_values(config)
    checkpoint = _rewind_to_checkpoint(run, config)
    record = dataclasses.replace(
        run.record, config=config.to_dict(), total_timesteps=config.total_timesteps
    )
    run.record = continued(record, run, checkpoint)
    if checkpoint:
        messages.log_new_budget(run.record, checkpoint.step)
    run.record = dataclasses.replace(
        run.record, state=RunState.RUNNING, diagnoses=[], **progress_on_disk(run)
    )
    run.save()  # This one write also migrates a run of an earlier format on disk.
    run.start_marker.unlink(missing_ok=True)


def _rewind_to_checkpoint(run: Run, config: TrainConfig) -> Checkpoint | None:
    """Take the run's folder back to its newest intact checkpoint, and return that checkpoint."""
    has_started = run.monitors.exists()
    checkpoints.commit_staged(run)
    checkpoints.check_has_checkpoint(run)
    newest_step = checkpoints.last_saved_step(run)
    checkpoint = checkpoints.newest_valid(run, with_replay=True)
    rewritten = repair.repair_logs(run, config, checkpoint) if checkpoint else {}
    aside = rewind(run, checkpoint, rewritten)
    forget_ranks(run)
    if checkpoint or has_started:
        message = messages.resuming(run, checkpoint, newest_step, aside)
        log.info("%s", message)
        run.note(IncidentKind.RESUME, checkpoint.step if checkpoint else 0, message)
    return checkpoint


def _train_single_rank(launch: Launch, stop: StopRequest) -> tuple[int, Exception | None]:
    """Train in this process. Return the exit code, and the error that ended training, if any."""
    from rlx.launch.rank import run_rank

    run = launch.run
    outcome = run_rank(run, stop, HeartbeatThread(run, 0, "", is_watched=False), launch.caller)
    if outcome.is_mistake and launch.new_folders and run.record.elapsed < _DISCARD_SECONDS:
        shutil.rmtree(run.path, ignore_errors=True)
        creation.remove_if_empty(launch.new_folders[1:])
        log.info("Nothing had been learnt, so no folder is kept.")
        return outcome.exit_code, outcome.error
    return _end(run, outcome.exit_code), outcome.error


def _train_ranks(launch: Launch, node: Node, stop: StopRequest) -> int:
    """Train with a process for each rank, and return the exit code."""
    run, code = launch.run, 1
    supervisor = Supervisor(run, run.config, node, stop, launch.caller.owns_terminal)
    try:
        code = _attempt_until_done(run, supervisor)
    finally:
        supervisor.dismiss(code)
    return _end(run, code)


def _attempt_until_done(run: Run, supervisor: Supervisor) -> int:
    """Run all ranks. After a fault, restart them from the last checkpoint, a few times at most."""
    config = run.config
    max_restarts = config.hardware.max_restarts
    window = FAILURE_MEMORY_STEPS * config.n_envs * config.hardware.world_size
    fault_steps: list[int] = []
    messages.log_ranks(config)
    while (code := supervisor.attempt()) is None:
        # A fault counts at its checkpoint's step, so one that always comes before the next
        # checkpoint is never forgotten.
        checkpoints.commit_staged(run)
        step = checkpoints.last_saved_step(run)
        fault_steps = [earlier for earlier in fault_steps if step - earlier < window] + [step]
        if len(fault_steps) > max_restarts:
            log.error("Giving up after %s restart(s) (hardware.max_restarts).", max_restarts)
            return 1
        log.warning("Restarting all ranks (%s of at most %s).", len(fault_steps), max_restarts)
        try:
            _rewind_to_checkpoint(run, config)
        except RlxError as error:
            log.error("%s", error)
            return error.exit_code
    return code


def _end(run: Run, code: int) -> int:
    """Commit the last checkpoint, publish the policy and record the end. Return the exit code."""
    try:
        checkpoints.commit_staged(run)
        checkpoints.prune(run, run.config.checkpoint.keep, [])
        checkpoints.publish_policy(run)
    except OSError as error:
        log.error("Could not finish writing %s: %s. Free some space, then resume.", run.path, error)
        code = 1
    try:
        run = repair.restore_record(run)  # This also reads what the ranks have written.
        progress = progress_on_disk(run)
        state = _final_state(run, code, progress["timesteps"])
        run.update(state=state, pause_at=run.record.pause_at if code else None, **progress)
    except OSError as error:
        log.error("Could not update %s: %s", run.record_file, error.strerror)
        print_result(f"Continue with: {messages.resume_command(run)}")
        return code or 1
    summary = messages.summary(run)
    log.info("%s", summary, extra={"file_only": True})
    if state is not RunState.PAUSED:
        _draw_curve(run)
    print_result(summary)
    return code


def _final_state(run: Run, code: int, step: int) -> RunState:
    record = run.record
    if code:
        return RunState.INTERRUPTED if code > 128 else RunState.FAILED
    has_steps_left = step < record.total_timesteps and not record.finish_reason
    return RunState.PAUSED if record.pause_at and has_steps_left else RunState.FINISHED


def _draw_curve(run: Run) -> None:
    try:
        from rlx.analysis.plot.command import save_run_curve

        save_run_curve(run)
    except Exception as error:
        log.warning("Could not draw %s: %s. `rlx plot` can try again.", run.curve.name, error)
