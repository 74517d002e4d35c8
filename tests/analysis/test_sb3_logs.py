import json

import numpy as np
import pytest
from analysis.logs import csv_rows, sb3_log, svg_texts, write

from rlx.analysis.dataframes import load_episodes
from rlx.analysis.loading import load_runs
from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.chart import build_chart
from rlx.errors import InputError

PROGRESS = (
    "rollout/ep_rew_mean,time/total_timesteps,time/time_elapsed,eval/mean_reward,train/loss\n"
    "10.5,1000,2,,\n,1500,,7.25,\n20.5,2000,4,,0.5\n60.5,3000,6,,0.25\n"
)


def chart_of(*paths, **options):
    return build_chart(load_runs(paths, by_step=True), PlotOptions(**options))


def points_of(path, **options):
    curve = chart_of(path, **options).panels[0].lines[0].curve
    return list(zip(curve.x, curve.y, strict=True))


def evaluations(path, results):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, timesteps=100 * np.arange(1, len(results) + 1), results=results)
    return path


def sb3_logger(folder, kind, means):
    from stable_baselines3.common.logger import configure

    logger = configure(str(folder), [kind])
    for step, mean in means.items():
        logger.record("rollout/ep_rew_mean", mean)
        logger.record("time/total_timesteps", step, exclude="tensorboard")
        logger.dump(step)
    logger.close()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["csv", "tensorboard"])
def test_running_means_are_named_as_such_and_not_smoothed_again(rlx, tmp_path, kind):
    for seed in 1, 2:
        sb3_logger(tmp_path / f"PPO_{seed}", kind, {100: 10.0, 200: 20.0, 300: 50.0 + seed})
    assert points_of(tmp_path / "PPO_1") == [(100, 10), (200, 20), (300, 51)]
    chart = chart_of(tmp_path)
    assert chart.panels[0].y_label == "Episode return, running mean as logged"
    assert chart.legend()["PPO"].text == "PPO (2 runs, running mean as logged)"
    outcome = rlx("report", ".", "format=json", "target=20", "out=r.html")
    (section,) = json.loads(outcome.out)["environments"]
    (group,) = section["groups"]
    assert (group["final_score"], group["target"]["median_steps"]) == (51.5, 200)
    assert group["runs"][0]["timesteps"] == 300 and "running mean" in section["notes"][-1]


def test_progress_has_evaluations_other_scalars_and_times(rlx, tmp_path):
    log = write(tmp_path / "ppo.csv", PROGRESS)
    assert points_of(log, y="eval") == [(1500, 7.25)]
    assert points_of(log, y="loss", x="walltime") == [(4, 0.5), (6, 0.25)]
    assert rlx("plot", log, "csv=t.csv", "terminal=true").code == 0
    last = csv_rows(tmp_path / "t.csv")[-1]
    assert list(last.values()) == ["ppo", "rollout/ep_rew_mean", "3000", "60.5"]
    for word in "x=episodes", "by=rank":
        assert rlx("plot", log, word).code == 2
    with pytest.raises(InputError, match="hold running means"):
        load_episodes(log)


@pytest.mark.parametrize(
    "content",
    [
        ("\ufeff" + PROGRESS.replace("\n", "\r\n")).encode(),
        "My run\n\n" + PROGRESS.replace(",", ";").replace(".", ","),
        PROGRESS.replace(",", "\t").encode("utf-16"),
        "\n".join([PROGRESS.split()[0], *PROGRESS.split()[:0:-1]]) + "\n",
    ],
)
def test_a_progress_file_that_a_spreadsheet_saved_gives_the_same_curve(tmp_path, content):
    log = write(tmp_path / "progress.csv", content)
    assert points_of(log) == [(1000, 10.5), (2000, 20.5), (3000, 60.5)]
    assert not load_runs([log])[0].problems


@pytest.mark.parametrize(
    ("more", "last", "said"),
    [
        ("70.5,40", (3000, 60.5), "dropped line 6"),
        ("#REF!,4000,8,,\n", (3000, 60.5), "dropped values in line 6"),
        ("1.5,2000,1,,\n", (2000, 1.5), "steps start again"),
    ],
)
def test_damage_and_restarts_are_reported(rlx, tmp_path, more, last, said):
    log = write(tmp_path / "progress.csv", PROGRESS + more)
    assert points_of(log)[-1] == last
    outcome = rlx("plot", log, "strict=true")
    assert outcome.code == 2 and said in outcome.err


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("progress.csv", "task,done\na,1\n", "no column time/total_timesteps"),
        ("progress.csv", "time/total_timesteps;rollout/ep_rew_mean\n1.000;2\n", "or thousands"),
        ("progress.csv", "time/total_timesteps,train/loss\n1,2\n", "lack rollout/ep_rew_mean"),
        ("events.out.tfevents.1", "hello", "no TensorBoard event"),
        ("evaluations.npz", "hello", "it is not SB3's"),
    ],
)
def test_a_file_without_returns_is_refused_with_the_cause(rlx, tmp_path, name, content, said):
    write(tmp_path / name, content)
    outcome = rlx("plot", ".")
    assert outcome.code == 2 and said in outcome.err


def test_lone_evaluations_are_plotted_and_ranked_by_default(rlx, tmp_path):
    files = [
        evaluations(tmp_path / f"{name}.npz", [[1, 3], [at, 9]]) for at, name in enumerate("ab")
    ]
    assert rlx("plot", *files, "out=p.svg").code == 0
    assert {"a", "b", "Evaluation return"} <= {*svg_texts(tmp_path / "p.svg")}
    report = json.loads(rlx("report", *files, "format=json").out)
    scores = [(group["label"], group["score"]) for group in report["environments"][0]["groups"]]
    assert (report["score"], scores) == ("eval", [("b", 5), ("a", 4.5)])


def test_each_kind_of_log_says_what_it_is_in_a_shared_panel(tmp_path):
    sb3_log(tmp_path / "a" / "0.monitor.csv", [1, 2])
    write(tmp_path / "b" / "progress.csv", PROGRESS)
    evaluations(tmp_path / "c" / "evaluations.npz", [[1, 3]])
    texts = [entry.text for entry in chart_of(tmp_path).legend().values()]
    assert texts == ["a", "b (running mean as logged)", "c (evaluations)"]


def test_the_logs_of_one_script_are_one_run_and_its_episodes_come_first(tmp_path):
    sb3_log(tmp_path / "0.monitor.csv", [1, 3])
    write(tmp_path / "PPO_1" / "progress.csv", PROGRESS)
    evaluations(tmp_path / "eval" / "evaluations.npz", [[4, 6]])
    assert len(load_runs([tmp_path])) == 1
    lasts = [points_of(tmp_path, y=y)[-1] for y in ("reward", "eval", "train/loss")]
    assert lasts == [(100, 2), (100, 5), (3000, 0.25)]
