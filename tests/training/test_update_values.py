"""Each value that an update logs is written once, at the step of that update."""

import pytest
from commands import scalars, toy

PPO = "algo=ppo", "algo.n_steps=20", "algo.batch_size=20", "algo.n_epochs=1"


def steps_of(folder, tag):
    return [step for step, _ in scalars(folder)[tag]]


def test_each_update_has_one_point_across_a_resume(train, start, run):
    # The first episode's end writes the other metrics in the middle of the second rollout.
    train(*toy(length=27), *PPO, "total_timesteps=60").wait()
    start("resume", run, "total_timesteps=100").wait()
    assert steps_of(run / "tensorboard", "train/loss") == [20, 40, 60, 80, 100]


def test_a_delayed_actors_loss_keeps_the_step_of_its_own_update(train, run):
    keys = "algo.learning_starts=4", "algo.batch_size=4", "algo.policy_kwargs.net_arch=[4]"
    train(
        "env=gym", "env.id=Pendulum-v1", "recipe=sb3", "algo=td3", *keys, "total_timesteps=11"
    ).wait()
    assert steps_of(run / "tensorboard", "train/critic_loss") == [5, 6, 7, 8, 9, 10, 11]
    assert steps_of(run / "tensorboard", "train/actor_loss") == [6, 8, 10]


@pytest.mark.long
@pytest.mark.parametrize("sharing", [[], ["gradients_per_update=2"]])
def test_several_ranks_log_each_update_once(train, run, sharing):
    keys = "algo=a2c", "hardware.ranks=2", *sharing, "total_timesteps=50"
    train(*toy(length=7), *keys).wait()
    assert steps_of(run / "tensorboard", "train/value_loss") == [10, 20, 30, 40, 50]
