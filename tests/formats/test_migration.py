"""Format 1 is migrated in memory when it is read, and on disk when a run is resumed."""

import itertools
import json
import shutil
import signal
from pathlib import Path

import pytest
from commands import QUICK, assert_same_run, checkpoint_steps, contents, record
from formats.killing import run_until_write

from rlx.errors import InputError
from rlx.runs.checkpoints import best_checkpoint
from rlx.runs.logs import Evaluation, append_evaluation
from rlx.runs.record import FORMAT, Change, IncidentCause
from rlx.runs.run import Run

HERE = Path(__file__).parent
LONGER = "total_timesteps=256", "eval.episodes=0", "hardware.vec=inline"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    shutil.unpack_archive(HERE / "format-1.tar.xz", folder, filter="data")
    return folder


@pytest.fixture
def old(stored, run):
    """A copy of a finished run of format 1, with one checkpoint at step 128."""
    return shutil.copytree(stored / "on-policy", run)


def edit_record(folder, *removed, **fields):
    values = {key: value for key, value in record(folder).items() if key not in removed}
    (folder / "run.json").write_text(json.dumps(values | fields))


def test_opening_fills_in_what_was_not_recorded_and_writes_nothing(old):
    config = record(old)["config"]
    del config["env"]["adapt"]
    edit_record(old, config=config, overrides=["algo=mine"])
    before = contents(old)
    run = Run.open(old)
    assert (run.record.format, run.record.code_unrecorded, run.record.changes) == (FORMAT, True, [])
    algo, env = run.config.algo, run.config.env
    assert (algo.label, algo.user_keys, env.adapt) == ("mine", None, False)
    assert contents(old) == before


def test_a_migrated_record_is_the_same_after_it_is_saved(stored, tmp_path):
    for name in "on-policy", "fork":
        shutil.copytree(stored / name, tmp_path / name)
    run = Run.open(tmp_path / "fork")
    assert run.record.first_started == record(tmp_path / "on-policy")["started"]
    run.save()
    assert record(run.path)["format"] == FORMAT
    assert Run.open(run.path).record == run.record


@pytest.mark.parametrize("text", ["name: [${seed}", "cut short at ${seed"])
def test_a_damaged_hydra_record_does_not_make_a_run_unreadable(old, text):
    (old / ".hydra/config.yaml").write_text(text)
    assert Run.open(old).config.from_seed == {}


def test_a_later_format_is_refused(old):
    edit_record(old, format=FORMAT + 1)
    with pytest.raises(InputError, match="Upgrade rlx"):
        Run.open(old)


def test_the_cause_of_an_incident_is_read_from_its_message(old):
    diverged = {"kind": "failure", "step": 9, "message": "Training diverged: a loss is NaN."}
    edit_record(old, incidents=[diverged])
    (old / "incidents.jsonl").write_text(json.dumps(diverged) + "\n")
    assert [incident.cause for incident in Run.open(old).record.incidents] == [
        IncidentCause.DIVERGED
    ]


def test_a_change_is_dated_by_the_checkpoints_that_lack_it(old):
    """The run was resumed twice, and only the second resume changed how it is evaluated."""
    shutil.copytree(old / "checkpoints/128", old / "checkpoints/300")
    config = record(old)["config"]
    config["eval"]["deterministic"] = False
    resumes = [{"kind": "resume", "step": step, "message": ""} for step in (128, 300)]
    edit_record(old, config=config, incidents=resumes)
    shutil.copytree(old / "checkpoints/128", old / "checkpoints/400")
    shutil.copy(old / "run.json", old / "checkpoints/400")
    run = Run.open(old)
    for step, mean in (300, 900), (400, 1):
        append_evaluation(run, Evaluation(step, mean, 0, mean, mean, 2, 0))
    assert run.record.changes == [Change(300, "eval.deterministic", True)]
    assert best_checkpoint(run).step == 400


def test_an_early_job_gets_its_sweep_and_a_command_of_its_own(stored, tmp_path):
    job = shutil.copytree(stored / "sweep", tmp_path / "grid") / "3"
    own_command = record(job)["command"]
    edit_record(
        job, "sweep", command=json.loads((job.parent / "sweep.json").read_text())["command"]
    )
    migrated = Run.open(job).record
    assert (migrated.sweep, migrated.command) == ("grid", own_command)


@pytest.mark.long
def test_old_and_new_checkpoints_work_side_by_side(start, old, tmp_path):
    start("fork", old, *LONGER, "hydra.run.dir=fork").wait()
    words = [*record(old)["overrides"], *QUICK, "total_timesteps=64"]
    start("train", *words, f"init={old}", "hydra.run.dir=warm").wait()
    assert record(tmp_path / "warm")["origin"] == record(old)["started"]
    assert record(old)["format"] == 1

    (old / "run.json").unlink()
    start("resume", old, *LONGER).wait()
    assert checkpoint_steps(old) == [128, 256]
    assert [record(old / f"checkpoints/{step}")["format"] for step in (128, 256)] == [1, FORMAT]
    assert_same_run(old, tmp_path / "fork")

    (old / "checkpoints/256/state.0.pt").unlink()
    assert "checkpoint at 128" in start("resume", old, "total_timesteps=320").wait().stderr
    assert [change["key"] for change in record(old)["changes"]] == ["total_timesteps"]


@pytest.mark.long
def test_a_resume_survives_a_kill_at_each_write_of_the_migration(start, old, tmp_path):
    reference = shutil.copytree(old, tmp_path / "reference")
    start("resume", reference, *LONGER).wait()
    for number in itertools.count():
        assert run_until_write(number, ["resume", old, *LONGER], old) == -signal.SIGKILL
        assert Run.open(old).record.timesteps == 128
        if record(old)["format"] == FORMAT:
            break
    assert number > 0
    start("resume", old, *LONGER).wait()
    assert_same_run(old, reference)
    assert record(old)["changes"] == record(reference)["changes"]


@pytest.mark.slow
def test_a_resume_survives_a_kill_at_each_of_all_its_writes(start, old, tmp_path):
    reference = shutil.copytree(old, tmp_path / "reference")
    start("resume", reference, *LONGER).wait()
    for number in itertools.count():
        run = shutil.copytree(old, tmp_path / str(number))
        if run_until_write(number, ["resume", run, *LONGER], run) == 0:
            break
        start("resume", run, *LONGER).wait()
        assert_same_run(run, reference)
        assert record(run)["changes"] == record(reference)["changes"], number
        assert record(run)["format"] == FORMAT
    print(f"{number} kills")
