import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from analysis.logs import START, header, rlx_run, sb3_log, write

from rlx import load_episodes
from rlx.analysis.curves import smooth
from rlx.errors import InputError


def test_files_merge_by_start_time_plus_t(tmp_path):
    sb3_log(tmp_path / "0.monitor.csv", [3, 5], t_start=START + 1.5)
    sb3_log(tmp_path / "1.monitor.csv", [1, 2, 4])
    sb3_log(tmp_path / "2.monitor.csv", [])
    episodes = load_episodes(tmp_path, window=2)
    assert list(episodes.r) == [1, 2, 3, 4, 5]
    assert list(episodes.source.str[0]) == list("11010")
    assert list(episodes.timesteps) == [50, 100, 150, 200, 250]
    assert list(episodes.walltime) == [1.25, 2.25, 2.75, 3.25, 3.75]
    assert list(episodes.smoothed) == [1, 1.5, 2.5, 3.5, 4.5]


@pytest.mark.parametrize(
    ("times", "walltime"),
    [([1, 5, 1, 2, 0.5], [1, 5, 6, 7, 7.5]), ([10, 11, 10.5, 12], [10, 11, 11, 12])],
    ids=["restarts", "a small step back"],
)
def test_a_clock_that_goes_back_keeps_the_file_order(tmp_path, times, walltime):
    rows = "".join(f"{at},5,{t}\n" for at, t in enumerate(times))
    episodes = load_episodes(write(tmp_path / "log.csv", header() + "r,l,t\n" + rows))
    assert list(episodes.r) == list(range(len(times)))
    assert list(episodes.walltime) == walltime


def test_an_rlx_run_has_its_true_steps_and_nothing_that_was_set_aside(tmp_path):
    run = rlx_run(tmp_path / "run", [1, 2, 3], workers=[(0, 0), (1, 0)], frame_skip=4)
    sb3_log(run.set_aside / "monitor" / "0.0.monitor.csv", [99])
    for path in (tmp_path, run.path, run.monitors):
        episodes = load_episodes(path)
        assert list(episodes.timesteps) == [100, 200, 300]
        assert list(episodes.frames) == [400, 800, 1200]
        assert set(episodes.run) == {"run"}


def test_another_tools_step_column_is_not_the_runs_count(tmp_path):
    episodes = load_episodes(write(tmp_path / "log", "r,l,t,step\n1,50,1,50\n1,60,2,60\n"))
    assert (list(episodes.timesteps), list(episodes.step)) == ([50, 110], [50, 60])


def test_lengths_of_other_tools_atari_logs_are_frames(tmp_path):
    sb3_log(tmp_path / "0.monitor.csv", [1, 2], length=120, env_id="PongNoFrameskip-v4")
    episodes = load_episodes(tmp_path)
    assert (list(episodes.frames), list(episodes.timesteps)) == ([120, 240], [30, 60])
    assert list(load_episodes(tmp_path, frame_skip=3).timesteps) == [40, 80]


def test_extras_get_their_types_and_never_replace_our_columns(tmp_path):
    write(tmp_path / "0.monitor.csv", "r,l,t,won,x,run\n1,2,3.5,True,[0.5],a\n1,2,5.5,False,,b\n")
    write(tmp_path / "1.monitor.csv", "r,l,t,won,lives\n1,2,4.5,True,3\n")
    episodes = load_episodes(tmp_path, y="won")
    assert episodes.won.dtype == bool
    assert list(episodes.smoothed) == pytest.approx([1, 1, 2 / 3])
    np.testing.assert_array_equal(episodes.x, [0.5, np.nan, np.nan])
    np.testing.assert_array_equal(episodes.lives, [np.nan, 3, np.nan])
    assert list(episodes["info.run"].dropna()) == ["a", "b"]


def test_environments_that_share_a_folder_are_separate_runs(tmp_path):
    sb3_log(tmp_path / "logs" / "a.monitor.csv", [1], env_id="A-v0")
    sb3_log(tmp_path / "logs" / "b.monitor.csv", [100], env_id="B-v0")
    episodes = load_episodes(tmp_path)
    assert dict(zip(episodes.run, episodes.smoothed, strict=True)) == {
        "logs (A-v0)": 1,
        "logs (B-v0)": 100,
    }


def test_every_log_is_found_once_whatever_its_path(tmp_path):
    odd = tmp_path / os.fsdecode(b"lr=[0.1] *\n\xff")
    file = sb3_log(odd / "monitor.csv", [1])
    (odd / "loop").symlink_to(tmp_path)
    sb3_log(tmp_path / "sacred" / "0.monitor.csv", [2])
    write(tmp_path / "sacred" / "run.json", '{"status": "COMPLETED"}')
    sb3_log(tmp_path / ".ipynb_checkpoints" / "0.monitor.csv", [3])
    assert list(load_episodes([tmp_path, odd], file).r) == [1, 2]


def test_bad_arguments_raise_input_errors(tmp_path):
    log = write(tmp_path / "0.monitor.csv", "r,l,t\n1,2,3\n1,2\n")
    with pytest.raises(InputError, match="No such file"):
        load_episodes(tmp_path / "missing")
    with pytest.raises(InputError, match="window=0"):
        load_episodes(log, window=0)
    with pytest.raises(InputError, match="line 3"):
        load_episodes(log, strict=True)


def test_importing_rlx_loads_no_library():
    check = "import sys, rlx; sys.exit(bool({'numpy', 'pandas', 'torch'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("window", [1, 2, 7, 50, 10**12])
def test_the_trailing_mean_agrees_with_pandas(window):
    values = np.random.default_rng(0).normal(size=50)
    expected = pd.Series(values).rolling(min(window, 50), min_periods=1).mean()
    np.testing.assert_allclose(smooth(values, window), expected, atol=1e-12)


def test_one_huge_episode_spoils_only_its_own_windows():
    assert list(smooth(np.array([1e30, 1, 2, 3, 4]), 2)[2:]) == [1.5, 2.5, 3.5]


def test_median_and_exponential_start_at_the_first_episode_and_skip_gaps():
    values = np.array([1, np.nan, 100, 4, 6])
    np.testing.assert_allclose(smooth(values, 3, "median"), [1, np.nan, 50.5, 4, 6])
    np.testing.assert_allclose(smooth(values, 3, "exponential")[:3], [1, np.nan, 100.5 / 1.5])
