# OLD: use rlx.launch.start
# ruff: noqa
# mypy: ignore-errors
from rlx.launch import start as new
from rlx.launch.checks import check_new_run, torchrun_overrides  # MOVED
from rlx.launch.start import set_up_process as tune_process  # MOVED
from rlx.launch.start import thread_variables  # MOVED
from rlx.runs.run import Run


def start(run, config, caller):
    opened = run if config.hardware.dry_run else Run.open(run.path)
    return new.start(new.Launch(opened, config, caller, new_folders=caller.new_folders))
