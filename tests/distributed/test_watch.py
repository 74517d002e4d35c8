from commands import wait_for

from rlx.config.schema import parse_config
from rlx.runs.folder import RunFolder
from rlx.training.vitals import Vitals
from rlx.training.watch import Watch


def test_a_rank_that_never_joins_is_named(tmp_path):
    hardware = {"ranks": 2, "timeout": 3}
    values = {"env": {"family": "gym", "id": "X"}, "algo": {"name": "a2c"}, "hardware": hardware}
    run = RunFolder(tmp_path)
    watch = Watch(run, parse_config(values), "now")
    present, of_an_earlier_attempt = Vitals(run, 0, "now"), Vitals(run, 1, "before")
    wait_for(watch.look)
    present.close()
    of_an_earlier_attempt.close()
    assert watch.faults == {1: "Rank 1 did not join within 3 s (hardware.timeout)."}
