"""What an environment carries between episodes is saved, or the resume says that it was not."""

import json
import shutil

import numpy as np
import pytest
from commands import TESTS, all_rows, assert_same_run, contents, habit, record, rows, toy

import rlx

A2C = "algo=a2c", "n_envs=1"
NORMALIZED = *habit("OffCentre"), "env.wrappers=[NormalizeObservation]", *A2C
NORMALIZED += "algo.learning_rate=0.01", "total_timesteps=1500"


def eval_mean(start, *arguments):
    return json.loads(start("eval", *arguments, "episodes=40", "json=true").wait().stdout)["mean"]


@pytest.mark.long
def test_a_wrappers_statistics_go_wherever_the_policy_goes(train, start, run, tmp_path):
    train(*NORMALIZED, "eval.episodes=40").wait()
    assert record(run)["evaluation"] == eval_mean(start, run) == 1
    for seed in range(4):
        assert "score 1.00" in start("record", run, f"seed={seed}").wait().stdout
    policy = rlx.load(run).policy()
    assert list(policy.predict(np.float32([[999], [1001]]), deterministic=True)[0]) == [0, 1]

    still = "algo.learning_rate=0", "total_timesteps=5", "eval.episodes=40"
    train(*NORMALIZED, *still, f"init={run}", into=tmp_path / "warm").wait()
    start("fork", run, "seed=1", "total_timesteps=1505", "hydra.run.dir=fork").wait()
    for later in "warm", "fork":
        assert record(tmp_path / later)["evaluation"] == 1
    assert "not exact" not in start("resume", "warm", "total_timesteps=20").wait().stderr

    shutil.copy(run / "model.zip", tmp_path / "alone.zip")
    said = start("eval", "alone.zip", *NORMALIZED[:3]).wait(2).stderr
    assert "has NormalizeObservation, and the policy was saved without its statistics" in said


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "env=gym",
            "env.id=CartPole-v1",
            "recipe=sb3",
            "env.wrappers=[NormalizeReward,NormalizeObservation]",
        ],
        [
            "env=gym",
            "env.id=CartPole-v1",
            "recipe=sb3",
            "env.wrappers=[{MaxAndSkipObservation:{skip:4}}]",
        ],
        [*habit("Global"), "n_envs=2", "hardware.vec=process"],
    ],
    ids=["normalising", "skipping", "global generators"],
)
@pytest.mark.long
def test_known_state_resumes_exactly(train, start, run, tmp_path, overrides):
    train(*A2C, *overrides, "total_timesteps=3000", into=tmp_path / "reference").wait()
    train(*A2C, *overrides, "total_timesteps=2510").wait()
    assert "warning" not in start("resume", run, "total_timesteps=3000").wait().stderr
    assert_same_run(run, tmp_path / "reference")


def test_an_environments_own_state_is_in_its_evaluation(train, run):
    train(*toy("SelfPromoting"), *A2C, "total_timesteps=1500").wait()
    level = 1 + len(all_rows(run)) // 30
    returns = rlx.load(run).evaluate(episodes=5).returns
    assert level > 5
    assert max(returns) >= level
    assert {score % level for score in returns} == {0}


def test_hidden_state_that_changes_the_rewards_is_named_and_reported(train, start, run):
    train(*habit("Hardening"), *A2C, "total_timesteps=1505").wait()
    said = start("resume", run, "total_timesteps=1600").wait().stderr
    assert "not exact: the environments did not replay to the same observations and rewards" in said
    assert "Hardening.episodes did not come back" in said
    assert "the resume at step 1,505 was not exact" in start("report", run).wait().stdout


def test_hidden_state_that_has_not_shown_yet_is_named(train, start, run):
    train(*habit("Hardening", every=1000), *A2C, "total_timesteps=1505").wait()
    said = start("resume", run, "total_timesteps=1600").wait().stderr
    assert "Hardening.episodes did not come back with the replay. The replayed steps" in said


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("lab_rules.py", "LATE = 1", "LATE = 2", "the source of lab_rules has changed"),
        ("lab_rules.py", "LATE = 1", "# A remark.\nLATE = (1)", None),
        ("lab_schedule.py", "1e-3", "1e-4", "the source of lab_schedule has changed"),
    ],
)
@pytest.mark.long
def test_an_edit_of_the_source_is_noticed(train, start, run, tmp_path, file, old, new, reason):
    source = (TESTS / "habits.py").read_text().replace("Habits", "Lab")
    (tmp_path / "lab_env.py").write_text(f"import lab_rules\n{source}")
    (tmp_path / "lab_rules.py").write_text("LATE = 1\n")
    (tmp_path / "lab_schedule.py").write_text("def rate(remaining):\n    return 1e-3\n")
    keys = "env=gym", "env.id=lab_env:LabBase-v0", "algo.learning_rate=lab_schedule.rate"
    train(*keys, *A2C, "total_timesteps=25").wait()
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    said = start("resume", run, "total_timesteps=50").wait().stderr
    assert said.count("not exact") == bool(reason)
    assert (reason or "") in said


@pytest.mark.parametrize(
    "env",
    [
        habit("Global"),
        pytest.param(["env=gym", "env.id=torch_habits:TorchDraws-v0"], marks=pytest.mark.long),
    ],
    ids=["random and numpy", "torch"],
)
def test_global_generators_give_one_result_on_every_back_end(train, run, tmp_path, env):
    overrides = *env, "algo=dqn", "n_envs=2", "total_timesteps=200", "eval.episodes=2"
    train(*overrides, "hardware.vec=inline").wait()
    train(*overrides, "hardware.workers=2", into=tmp_path / "workers").wait()
    assert_same_run(run, tmp_path / "workers")
    assert record(run)["evaluation"] == record(tmp_path / "workers")["evaluation"]

    trained = [round(row[0], 6) for row in all_rows(run)]
    evaluated = [round(score, 6) for score in rlx.load(run).evaluate(episodes=4).returns]
    assert len({*trained, *evaluated}) == 20 + 4


@pytest.mark.long
def test_a_replay_is_announced_and_can_be_turned_off(train, start, run, tmp_path):
    def orders():
        return len((tmp_path / "orders.txt").read_text().splitlines())

    train(*habit("Orders", delay=0.04), *A2C, "total_timesteps=100", "env.replay=false").wait()
    assert orders() == 100
    said = start("resume", run, "total_timesteps=110").wait().stderr
    assert ("not exact: env.replay is false" in said, orders()) == (True, 110)

    train(
        *habit("Orders", delay=0.04), *A2C, "total_timesteps=100", into=tmp_path / "slowly"
    ).wait()
    (tmp_path / "slow").touch()
    said = start("resume", "slowly", "total_timesteps=105").wait().stderr
    assert "Replaying up to 100 steps" in said
    assert " of 100 steps." in said
    before = orders()
    start("resume", "slowly", "total_timesteps=110", "env.replay=false").wait()
    assert orders() == before + 5


def test_steps_inside_a_reset_count_towards_the_episode_that_they_begin(train, run):
    overrides = *habit("Base"), "env.wrappers=[habits.WarmUp]", *A2C, "total_timesteps=25"
    train(*overrides, "eval.episodes=12").wait()
    assert rows(run) == {"0.0.monitor.csv": [(10, 7, 7), (10, 7, 14), (10, 7, 21)]}
    assert record(run)["evaluation"] == 10


def test_changed_spaces_are_named_and_the_run_is_untouched(train, start, run, tmp_path):
    source = (TESTS / "habits.py").read_text().replace("Habits", "Lab")
    (tmp_path / "lab_env.py").write_text(source)
    train("env=gym", "env.id=lab_env:LabBase-v0", *A2C, "total_timesteps=25").wait()
    before = contents(run)
    (tmp_path / "lab_env.py").write_text(source.replace("Box(-1, 1, (2,))", "Box(-1, 1, (17,))"))
    for command in (
        ["resume", run, "total_timesteps=50"],
        ["eval", run],
        ["record", run, "out=a.gif"],
    ):
        said = start(*command).wait(2).stderr
        assert "its observation space is Box(-1.0, 1.0, (2,), float32)" in said
    assert contents(run) == before


@pytest.mark.parametrize(("live_from", "spare_steps"), [(0, 2), (3, 15)])
def test_a_replay_stops_at_its_first_difference(
    train, start, run, tmp_path, live_from, spare_steps
):
    words = "env=plant:PlantExchange-v0", f"env.kwargs.live_from={live_from}", "algo=a2c"
    train(*words, "total_timesteps=200").wait()
    (tmp_path / "orders.txt").unlink()
    assert "not exact" in start("resume", run, "total_timesteps=210").wait().stderr
    orders = (tmp_path / "orders.txt").read_text().splitlines()
    assert len(orders) == spare_steps + live_from + 10


def test_saved_state_does_not_undo_the_keys_of_a_fork(train, start, run, tmp_path):
    train(
        "env=plant:PlantLevels-v0", "env.kwargs.length=5", "algo=a2c", "total_timesteps=10"
    ).wait()
    start("fork", run, "env.kwargs.length=10", "total_timesteps=30", "hydra.run.dir=fork").wait()
    # The episodes take the new length, and the wage goes on rising.
    assert all_rows(tmp_path / "fork", ("r", "l")) == [(5, 5), (10, 5), (30, 10), (40, 10)]


def test_a_fork_and_an_evaluation_notice_an_edited_reward(train, start, run, tmp_path):
    source = (TESTS / "plant.py").read_text().replace('"Plant', '"Own')
    (tmp_path / "own.py").write_text(source)
    train("env=own:OwnOven-v0", "algo=a2c", "total_timesteps=10", "hardware.vec=inline").wait()
    assert "has changed" not in start("eval", run).wait().stderr
    (tmp_path / "own.py").write_text(source.replace("return 1.0", "return -1.0"))
    assert "The source of own has changed" in start("eval", run).wait().stderr
    said = start("fork", run, "seed=1", "total_timesteps=15").wait().stderr
    assert "the source of own has changed" in said
