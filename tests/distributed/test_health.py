from commands import wait_for

from rlx.config.schema import parse_config
from rlx.launch.supervisor import HealthMonitor
from rlx.runs.folder import RunFolder
from rlx.training.heartbeat import HeartbeatThread


def test_a_rank_that_never_joins_is_named(tmp_path):
    hardware = {"ranks": 2, "timeout": 3}
    values = {"env": {"family": "gym", "id": "X"}, "algo": {"name": "a2c"}, "hardware": hardware}
    run = RunFolder(tmp_path)
    health = HealthMonitor(run, parse_config(values), "now")
    present, of_an_earlier_attempt = (
        HeartbeatThread(run, 0, "now"),
        HeartbeatThread(run, 1, "before"),
    )
    wait_for(health.poll)
    present.close()
    of_an_earlier_attempt.close()
    assert health.faults == {1: "Rank 1 did not join within 3 s (hardware.timeout)."}
