"""Adding seeds to a sweep, planned without training."""

import dataclasses
import json
import shutil

import pytest

from rlx.config.changes import changed_config
from rlx.config.hydra_job import write_hydra_record
from rlx.config.resolver import Resolver
from rlx.config.schema import parse_config
from rlx.config.words import Command
from rlx.errors import InputError
from rlx.runs.folder import SweepFolder
from rlx.runs.sweep import SweepRecord, read_sweep
from rlx.sweeps.grid import with_more_seeds
from rlx.sweeps.jobs import prepare_run
from rlx.sweeps.planning import plan_job

MAZES = """
id: CartPole-v1
wrappers: [{Noise: {key: "${env.kwargs.layout}"}}, {Maze: {number: "${seed}"}}]
kwargs:
  layout: ${seed}
  file: ${oc.env:MAZES,/mazes}/${.layout}.txt
  size: 9
"""


@pytest.fixture
def sweep(tmp_path):
    (tmp_path / "conf/env").mkdir(parents=True)
    (tmp_path / "conf/env/mazes.yaml").write_text(MAZES)
    (tmp_path / "sweep").mkdir()
    return SweepFolder(tmp_path / "sweep")


def planned(sweep, started=()):
    """Return the record of a sweep of two algorithms on seeds 0 and 1."""
    jobs, home = [], sweep.path.parent
    command = "rlx train -m --config-dir conf env=mazes recipe=zoo algo=a2c,ppo seed=0,1"
    resolver = Resolver(Command.parse(["--config-dir", str(home / "conf")]))
    for algo, seed in ("a2c", 0), ("a2c", 1), ("ppo", 0), ("ppo", 1):
        words = ["env=mazes", "recipe=zoo", f"algo={algo}", "name=run-${seed}", f"seed={seed}"]
        jobs.append(plan_job(resolver, words, len(jobs)))
        if jobs[-1].folder in started:
            write_hydra_record(resolver.resolve(words, 0).tree, sweep.path / jobs[-1].folder)
    return SweepRecord(command=command, working_dir=str(home), parallel=1, jobs=jobs)


def assert_resolved_for_seed_7(added):
    assert [(job.config["algo"]["name"], job.config["seed"]) for job in added] == [
        ("a2c", 7),
        ("ppo", 7),
    ]
    for config in (job.config for job in added):
        assert config["env"]["kwargs"] == {"layout": 7, "file": "/mazes/7.txt", "size": 9}
        assert config["env"]["wrappers"] == [{"Noise": {"key": 7}}, {"Maze": {"number": 7}}]
        assert config["name"] == "run-7"


def test_each_configuration_gets_one_job_with_values_resolved_for_its_seed(sweep, monkeypatch):
    record = planned(sweep)
    shutil.rmtree(sweep.path.parent / "conf")
    sweep.hydra_record.write_text("hydra: {sweep: {subdir: '${algo.name}/${seed}'}}")
    more = with_more_seeds(sweep, record, "1,7,7")
    assert_resolved_for_seed_7(more.jobs[4:])
    assert [job.folder for job in more.jobs[4:]] == ["a2c/7", "ppo/7"]
    assert with_more_seeds(sweep, more, "7") == more

    pinned = changed_config(parse_config(record.jobs[0].config), {"env.kwargs.layout": 3})
    assert changed_config(pinned, {"env.kwargs.file": "a", "env.wrappers": []}).from_seed == {
        "name": "run-${seed}"
    }
    monkeypatch.setenv("MAZES", "/elsewhere")
    with pytest.raises(InputError, match="something that has changed since"):
        with_more_seeds(sweep, record, "7")


def test_a_format_1_sweep_without_from_seed_gets_the_same_jobs(sweep):
    record = planned(sweep, started=["1"])
    for job in record.jobs:
        del job.config["from_seed"]
    sweep.record_file.write_text(json.dumps(vars(record) | {"format": 1}, default=vars))
    record = read_sweep(sweep, for_resume=True)
    assert_resolved_for_seed_7(with_more_seeds(sweep, record, "7").jobs[4:])


def test_a_new_job_starts_from_the_sweeps_copy_of_a_policy_that_has_moved(sweep):
    record = planned(sweep)
    record = dataclasses.replace(record, jobs=record.jobs[:1])
    first = prepare_run(sweep, record, record.jobs[0])
    first.init.path.mkdir()
    first.init.model.write_bytes(b"weights")
    record.jobs[0].config["init"] = "moved/away"
    more = with_more_seeds(sweep, record, "7")
    assert prepare_run(sweep, more, more.jobs[1]).init.model.read_bytes() == b"weights"
