"""An id or an environment that cannot be used gets one message with the cause and a remedy."""

import pytest

from rlx.config.environments import GymConfig
from rlx.envs.families.gym import make_env
from rlx.errors import InputError


@pytest.mark.parametrize(
    ("retired", "replacement"),
    [
        ("PongDeterministic-v4", "env=PongNoFrameskip-v4"),
        ("Pong-ram-v4", "env=gym env.id=ALE/Pong-v5 env.kwargs.obs_type=ram"),
        ("ALE/Breakout-ram-v5", "env=gym env.id=ALE/Breakout-v5 env.kwargs.obs_type=ram"),
        ("Breakout-v5", "env=ALE/Breakout-v5"),
        ("Hopper-v3", "env=Hopper-v5"),
        ("Reacher-v2", "env=Reacher-v5"),
    ],
)
def test_a_retired_id_is_refused_with_its_replacement(retired, replacement):
    with pytest.raises(InputError, match=rf"{replacement}\.$"):
        make_env(GymConfig(family="gym", id=retired))


def test_an_atari_id_without_its_namespace_trains(train):
    train("env=Pong-v4", "algo=a2c", "total_timesteps=5").wait()


def test_an_environment_that_cannot_render_gets_one_message(train, start, run):
    train("env=plant:PlantOven-v0", "algo=a2c", "total_timesteps=5").wait()
    (line,) = start("record", run).wait(2).stderr.splitlines()
    assert "cannot render" in line


@pytest.mark.long
def test_a_module_may_turn_warnings_into_errors(train, start, run, tmp_path):
    pytest.importorskip("onnxruntime", reason="needs [export]")
    (tmp_path / "strict.py").write_text(
        "import warnings, plant\nwarnings.filterwarnings('error')\n"
    )
    words = "env=strict:PlantLamp-v0", "algo=a2c", "total_timesteps=5", "eval.episodes=1"
    said = train(*words).wait().stderr + start("export", run).wait().stderr
    assert "Warning" not in said
