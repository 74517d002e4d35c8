# OLD: use rlx.launch.start.prepare_resume, or rlx.launch.checks with a Run
# ruff: noqa
# mypy: ignore-errors
from rlx.launch import checks, messages, repair
from rlx.launch.checks import is_complete  # MOVED
from rlx.runs.run import Run


def resumed_config(run, typed):
    return checks.resumed_config(Run.open(run.path), typed)


def resume_finished(run, config):
    repair.resume_finished(Run.open(run.path), config)


def describe_completion(run, record):
    return messages.already_finished(Run(run.path, record))


def check_resumable(run, config, callbacks=()):
    checks.check_resumable(Run.open(run.path), config, callbacks)
