"""Input past a limit is refused before it has filled any memory."""

import resource

import pytest
from commands import QUICK, Command


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("n_envs=1e6", "n_envs=1,000,000 is over the limit of 16,384"),
        ("n_envs=1100", "the hard limit here is 1,024 (ulimit -Hn)"),
        ("hardware.ranks=1000", "over the limit of 512"),
        ("hardware.ranks=200", "hardware.ranks=200 would need at least 30.0 GB"),
        ("algo.policy_kwargs.net_arch=[1000000,1000000]", "net_arch, or your own layers, smaller"),
        ("algo.policy_kwargs.net_arch=[25000,25000]", "The network would need at least"),
        ("algo=dqn algo.batch_size=1e10", "over the limit of 10,000,000"),
        ("algo=dqn algo.batch_size=1e7", "Lower algo.batch_size"),
        ("algo=dqn algo.buffer_size=1e9", "Lower algo.buffer_size"),
        ("algo.n_steps=1e8", "Lower algo.n_steps or n_envs"),
        ("env=pong env.frame_stack=1e6", "over the limit of 256"),
        ("-m seed=range(0,1000000000)", "more than the limit of 100,000 jobs"),
        ("-m seed=range(0,1000) n_envs=range(1,1000)", "This sweep has 999,000 jobs"),
    ],
)
def test_too_much_is_refused_under_a_cap_on_memory(tmp_path, words, message):
    caps = {resource.RLIMIT_AS: 8 << 30, resource.RLIMIT_NOFILE: 1024}
    command = Command(["train", *QUICK, *words.split()], tmp_path, limits=caps)
    try:
        assert message in command.wait(2, seconds=60).stderr
    finally:
        command.end()
    assert list(tmp_path.iterdir()) == []
