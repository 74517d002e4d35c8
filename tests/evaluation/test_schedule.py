"""When a run is evaluated, for how long, and which checkpoint is then the best."""

import itertools
import math
import statistics
from types import SimpleNamespace

import pytest
from commands import QUICK

import rlx
from rlx.envs.seeding import evaluation_seed
from rlx.runs.folder import RunFolder
from rlx.runs.logs import Evaluation, best_of, read_evaluations

A2C = *QUICK, "algo=a2c", "hardware.vec=inline", "eval.episodes=3"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_time_limit(monkeypatch):
    """However slow this machine is, no evaluation is skipped for its time."""
    monkeypatch.setattr("rlx.training.evaluation_hook._MIN_SECONDS", math.inf)


@pytest.fixture
def step_clock(monkeypatch):
    """Time passes only in the environment's steps, so the count does not depend on the machine."""
    steps = []
    clock = SimpleNamespace(sleep=steps.append, monotonic=lambda: len(steps))
    for module in "plant", "rlx.training.evaluation_hook", "rlx.evaluation.scoring":
        monkeypatch.setattr(f"{module}.time", clock)
    monkeypatch.setattr("rlx.training.context.RankContext.elapsed", property(lambda _: len(steps)))


def evaluations(run):
    return read_evaluations(RunFolder(run.path))


def test_a_short_run_is_evaluated_ten_times_and_keeps_its_best(no_time_limit):
    words = (
        "env=gym",
        "env.id=CartPole-v1",
        "recipe=sb3",
        "env.max_episode_steps=40",
        "total_timesteps=500",
    )
    frozen = "algo.learning_rate=0", "algo.policy_kwargs.net_arch=[]"
    run = rlx.train(*A2C, *words, *frozen, "callbacks.ruin._target_=plant.Ruin")
    assert [each.step for each in evaluations(run)] == list(range(50, 501, 50))
    assert run.evaluate(checkpoint="best").mean == 40
    assert run.evaluate().mean < 12


def test_costly_evaluations_play_fewer_episodes(step_clock):
    words = "env=plant:PlantOven-v0", "total_timesteps=1000"
    *during, last = evaluations(rlx.train(*A2C, *words, "eval.episodes=20"))
    assert (len(during), last.episodes) == (9, 20)
    assert 50 <= 5 * sum(each.episodes for each in during) < 100


def test_short_evaluations_take_turns_through_the_episodes(step_clock):
    words = "env=plant:PlantLottery-v0", "total_timesteps=1000", "eval.episodes=7"
    run = rlx.train(*A2C, *words)
    *during, last = evaluations(run)
    scores = [5.0 * (evaluation_seed(run.config.seed, episode) % 100) for episode in range(7)]
    assert last.mean == pytest.approx(statistics.fmean(scores))
    assert max(each.episodes for each in during) < 7 < sum(each.episodes for each in during)
    in_turn = itertools.cycle(scores)
    for each in during:
        assert each.mean == statistics.fmean(itertools.islice(in_turn, each.episodes))


def test_an_evaluation_that_outlasts_its_share_is_finished_and_paid_back(step_clock):
    # Six copies play 30 steps at once, and a tenth of the run earns 7.
    words = "env=plant:PlantOven-v0", "total_timesteps=1000", "eval.episodes=6", "eval.n_envs=6"
    found = evaluations(rlx.train(*A2C, *words))
    assert [(each.step, each.episodes) for each in found] == [(100, 6), (900, 6), (1000, 6)]


def test_a_lucky_episode_is_not_the_best():
    def scored(step, mean, episodes):
        return Evaluation(step, mean, 10.0 * (episodes > 1), math.nan, math.nan, episodes, 0)

    assert best_of([scored(1, 110, 1), scored(2, 100, 10)]).step == 2
    # An easy first episode alone can be two deviations above the mean.
    assert best_of([scored(1, 125, 1), scored(2, 100, 10)]).step == 2
    assert best_of([scored(1, 130, 1), scored(2, 100, 10)]).step == 1
    assert best_of([scored(1, 104, 9), scored(2, 100, 10)]).step == 1
    assert best_of([scored(1, 101, 10), scored(2, 100, 10)]).step == 1


def test_a_score_does_not_depend_on_the_evaluations_before_it(no_time_limit):
    run = rlx.train(*A2C, "env=plant:PlantCounting-v0", "total_timesteps=50")
    assert [each.mean for each in evaluations(run)] == [5 * (1 + 2 + 3) / 3] * 10


def test_the_best_of_a_fork_is_not_its_parents_under_another_reward(start, tmp_path):
    parent = rlx.train(*A2C, "env=plant:PlantOven-v0", "total_timesteps=10", "eval.every=0")
    words = "env.kwargs.length=2", "total_timesteps=20", "hydra.run.dir=fork"
    start("fork", parent.path, *words).wait()
    assert rlx.load(tmp_path / "fork").evaluate(checkpoint="best").step == 20


def test_no_default_cuts_an_episode_that_ends(monkeypatch):
    monkeypatch.setattr("rlx.evaluation.scoring._ENDLESS_STEPS", 30)
    words = *A2C, "env=plant:PlantOven-v0", "eval.every=0"
    endless = "env.kwargs.length=0", "total_timesteps=5"
    results = [
        evaluations(rlx.train(*words, *more))[-1]
        for more in (
            (*endless, "env.max_episode_steps=70"),
            ("env.kwargs.length=70", "total_timesteps=70"),
            endless,
        )
    ]
    found = [(each.mean, each.episodes, each.capped) for each in results]
    assert found == [(70, 3, 0), (70, 3, 0), (30, 1, 1)]
