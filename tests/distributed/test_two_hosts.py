"""torchrun on two hosts, which are network namespaces joined by a virtual cable."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest
from commands import (
    QUICK,
    TESTS,
    all_end,
    checkpoint_steps,
    heartbeats,
    is_training,
    record,
    rows,
    toy,
    wait_for,
)

pytestmark = pytest.mark.cluster

ADDRESSES = "10.213.0.1", "10.213.0.2"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"rlx-test-{os.getpid()}-{number}" for number in (0, 1)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    try:
        ip("netns", "add", names[1])
        veth_pair = "cable", "type", "veth", "peer", "cable", "netns", names[1]
        ip("-n", names[0], "link", "add", *veth_pair)
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.fixture
def torchrun(hosts, tmp_path):
    launchers = []

    def torchrun(*arguments):
        for number, host in enumerate(hosts):
            launcher = "--nnodes=2", f"--node-rank={number}", f"--master-addr={ADDRESSES[0]}"
            command = sys.executable, "-m", "torch.distributed.run", *launcher, "-m", "rlx"
            with open(tmp_path / f"host{number}.txt", "w") as output:
                launchers.append(
                    psutil.Popen(
                        ["ip", "netns", "exec", host, *command, *arguments],
                        cwd=tmp_path,
                        env=os.environ | {"PYTHONPATH": str(TESTS)},
                        stdout=output,
                        stderr=output,
                    )
                )
        return launchers

    yield torchrun
    for launcher in launchers:
        if launcher.poll() is None:
            for process in [*launcher.children(), launcher]:
                process.kill()


def started_run(folder):
    wait_for(lambda: any(is_training(run) for run in folder.glob("outputs/*/*")), 150)
    (run,) = folder.glob("outputs/*/*")
    return run


def test_a_cut_link_is_reported_and_training_continues_once_it_is_back(hosts, torchrun, tmp_path):
    overrides = *toy(delay=0.01), "algo=a2c", "total_timesteps=1000", "checkpoint.every=100"
    launchers = torchrun("train", *QUICK, *overrides, "hardware.timeout=8")
    run, output = started_run(tmp_path), (tmp_path / "host0.txt").read_text
    wait_for(lambda: checkpoint_steps(run))
    ranks = [psutil.Process(heartbeat.pid) for heartbeat in heartbeats(run).values()]
    ip("-n", hosts[1], "link", "set", "cable", "down")
    wait_for(lambda: "check the network between the hosts" in output())
    ip("-n", hosts[1], "link", "set", "cable", "up")

    assert [launcher.wait(120) for launcher in launchers] == [0, 0], output()
    assert all_end(ranks)
    assert "Restarting all ranks" in output()
    assert record(run)["config"]["hardware"]["nodes"] == 2
    expected = [(10, 10, step) for step in range(20, 1001, 20)]
    assert rows(run) == {"0.0.monitor.csv": expected, "1.0.monitor.csv": expected}


def test_a_parameter_server_drops_a_worker_that_it_cannot_reach(hosts, torchrun, tmp_path):
    overrides = *toy(delay=0.01), "algo=a3c", "n_envs=1", "total_timesteps=3000"
    launchers = torchrun("train", *QUICK, *overrides, "hardware.timeout=8")
    run, output = started_run(tmp_path), (tmp_path / "host0.txt").read_text
    ip("-n", hosts[1], "link", "set", "cable", "down")
    wait_for(lambda: "has not reached the parameter server" in output())
    ip("-n", hosts[1], "link", "set", "cable", "up")

    assert [launcher.wait(120) for launcher in launchers] == [0, 0], output()
    assert [incident["message"][:7] for incident in record(run)["incidents"]] == ["Rank 1 "]
    assert record(run)["state"] == "finished"
