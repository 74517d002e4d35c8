"""One run from start to stop. Starting a run and resuming one are the same thing."""

import contextlib
import dataclasses
import importlib
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from rlx.config.schema import TrainConfig
from rlx.envs.checks.quick import with_success_column
from rlx.envs.vector.pool import FAILURE_MEMORY_STEPS
from rlx.errors import RlxError
from rlx.launch.budget import explain_new_budget
from rlx.launch.caller import Caller
from rlx.launch.ending import end_run
from rlx.launch.node import Node
from rlx.launch.opening import log_opening, with_subclass_values
from rlx.launch.repair import mend_logs
from rlx.launch.supervision.supervisor import Supervisor
from rlx.launch.supervision.worker_group import follow_leader
from rlx.runs.checkpoints import (
    Checkpoint,
    check_has_checkpoint,
    commit_staged,
    list_checkpoints,
    newest_valid,
)
from rlx.runs.folder import RunFolder
from rlx.runs.history import continued
from rlx.runs.ranks import forget_ranks
from rlx.runs.record import RunState, note_incident, read_record, update_record, write_record
from rlx.runs.recovery import progress_on_disk
from rlx.runs.rewind import rewind
from rlx.system.children import kill_descendants_on_exit
from rlx.system.console import log_to_file
from rlx.system.signals import StopRequest
from rlx.system.user_code import add_to_module_path
from rlx.trackers.background import mirroring
from rlx.training.heartbeat import HeartbeatThread

# A new run that fails in users' code within this time, before any update, leaves no folder.
_TRIAL_SECONDS = 120.0

log = logging.getLogger(__name__)


def launch(run: RunFolder, node: Node, config: TrainConfig, caller: Caller) -> int:
    """Train `run` on this node under `config`, and return the exit code."""
    record = read_record(run)
    add_to_module_path(record.working_dir)
    add_to_module_path(os.getcwd())
    if not node.leads:
        with kill_descendants_on_exit(), StopRequest().listening() as stop:
            return follow_leader(run, config, node, stop)
    with run.lock():
        if config.hardware.world_size == 1:
            # Imported before signals mean "save": there is nothing to save yet.
            importlib.import_module("rlx.launch.rank")
        stop = StopRequest(may_exit=not caller.is_library)
        with log_to_file(run.log(0)), kill_descendants_on_exit(), stop.listening():
            return _lead(run, config, node, stop, caller)


def _lead(
    run: RunFolder, config: TrainConfig, node: Node, stop: StopRequest, caller: Caller
) -> int:
    if not run.monitors.exists() and not list_checkpoints(run):
        log_opening(config)
        config = with_success_column(config)
    config = with_subclass_values(config)
    checkpoint = _go_back_to_checkpoint(run, config)
    record = read_record(run)
    record.config, record.total_timesteps = config.to_dict(), config.total_timesteps
    record = continued(run, checkpoint, record)
    if checkpoint:
        explain_new_budget(record, checkpoint.step)
    progress = progress_on_disk(run, record)
    write_record(run, dataclasses.replace(record, state=RunState.RUNNING, diagnoses=[], **progress))
    run.start_marker.unlink(missing_ok=True)
    stop.on_second_interrupt = lambda: update_record(run, state="interrupted")
    with mirroring(run, config, stop):
        code, error = _train(run, config, node, stop, caller)
    if error and caller.is_library:
        raise error
    return code


def _train(
    run: RunFolder, config: TrainConfig, node: Node, stop: StopRequest, caller: Caller
) -> tuple[int, BaseException | None]:
    if config.hardware.world_size == 1:
        from rlx.launch.rank import run_rank

        heartbeat = HeartbeatThread(run, 0, "", is_watched=False)
        outcome = run_rank(run, stop, heartbeat, caller)
        if outcome.is_mistake and caller.new_folders and read_record(run).elapsed < _TRIAL_SECONDS:
            code = outcome.exit_code
            _remove(caller.new_folders)
        else:
            code = end_run(run, config, outcome.exit_code)
        return code, outcome.error
    supervisor, code = Supervisor(run, config, node, stop, caller.owns_terminal), 1
    try:
        code = _supervise(run, config, supervisor)
    finally:
        supervisor.dismiss(code)
    return end_run(run, config, code), None


def _remove(new_folders: Sequence[Path]) -> None:
    run, *parents = new_folders
    shutil.rmtree(run, ignore_errors=True)
    # Another run may have moved into one of them since.
    with contextlib.suppress(OSError):
        for parent in parents:
            parent.rmdir()
    log.info("Nothing had been learnt, so no folder is kept.")


def _supervise(run: RunFolder, config: TrainConfig, supervisor: Supervisor) -> int:
    most, faults = config.hardware.max_restarts, list[int]()
    memory = FAILURE_MEMORY_STEPS * config.n_envs * config.hardware.world_size
    gradients = config.gradients_per_update
    mode = (
        "in step"
        if gradients == "all"
        else f"with a server that updates on {gradients} gradient(s)"
    )
    log.info("Starting %s ranks, %s.", config.hardware.world_size, mode)
    while (code := supervisor.attempt()) is None:
        # Going by checkpoints, a fault that comes back before the next one is always in succession.
        commit_staged(run)
        saved = max((each.step for each in list_checkpoints(run)), default=0)
        faults = [step for step in faults if saved - step < memory] + [saved]
        if (restarts := len(faults)) > most:
            log.error("Giving up after %s restart(s) (hardware.max_restarts).", most)
            return 1
        log.warning("Restarting all ranks (%s of at most %s).", restarts, most)
        try:
            _go_back_to_checkpoint(run, config)
        except RlxError as error:
            log.error("%s", error)
            return error.exit_code
    return code


def _go_back_to_checkpoint(run: RunFolder, config: TrainConfig) -> Checkpoint | None:
    has_started = run.monitors.exists()
    commit_staged(run)
    check_has_checkpoint(run)
    checkpoint = newest_valid(run, with_replay=True)
    newest = list_checkpoints(run)[-1:]
    aside = rewind(run, checkpoint, mend_logs(run, config, checkpoint) if checkpoint else {})
    forget_ranks(run)
    if checkpoint:
        message = f"Resuming from the checkpoint at {checkpoint.step:,} steps."
        if [checkpoint] != newest:
            message += f" The one at {newest[0].step:,} was damaged."
    elif has_started:
        message = "This run was stopped before its first checkpoint, so it starts over."
        if (record := read_record(run)).state != "running" and record.timesteps:
            message = "This run's checkpoints and its model.zip are gone, so it starts over."
    else:
        return None
    if aside:
        message += f" What it had logged since is set aside in {aside.relative_to(run.path)}."
    log.info("%s", message)
    note_incident(run, "resume", checkpoint.step if checkpoint else 0, message)
    return checkpoint
