import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from analysis.logs import rlx_run, sb3_log

from rlx.analysis.grouping import group_runs
from rlx.analysis.loading import load_runs
from rlx.analysis.text import rounded_numbers
from rlx.cli.commands.completion import completions

SHARED = ["env=cartpole", "total_timesteps=1e6", "algo.policy_kwargs.net_arch=[256,256,256]"]


def named(path, rewards=(1,), algo="ppo", seed=0, rate=1e-3, **keys):
    config = {"env": {"name": "cartpole", "id": "CartPole-v1"}, "seed": seed, **keys}
    config["algo"] = {"name": algo, "learning_rate": rate}
    overrides = [*SHARED, f"algo={algo}", f"seed={seed}", f"algo.learning_rate={rate}"]
    config.setdefault("hardware", {"ranks": 1, "nodes": 1})
    return rlx_run(path, rewards, config=config, overrides=overrides, score=rewards[-1])


@pytest.fixture
def runs(tmp_path):
    day = tmp_path / "outputs" / "2030-01-01" / "10-30-06-gprt"
    named(day / "0", [5], name="base line", tags=["paper", "v2"])
    named(day / "1", [9], seed=1, rate=0.000123456789, tags=["paper"])
    named(day / "2", [7], algo="a2c")
    return day


def listed(rlx, *words):
    outcome = rlx("status", "json=true", *words)
    assert outcome.code == 0, outcome.err
    return "".join(row["path"][-1] for row in json.loads(outcome.out))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("algo=ppo tags=paper", "01"),
        ("tags=[paper,v2]", "0"),
        ("tags=v2,nothing", "0"),
        ("name=base*", "0"),
        ("name=null", "12"),
        ("env=CartPole-v1 seed=1,2", "1"),
        ("learning_rate=1e-3 state=finished", "02"),
        ("sort=score", "120"),
        ("sort=-score", "021"),
        ("sort=algo.learning_rate", "102"),
        ("sort=name", "012"),
    ],
)
def test_status_filters_and_sorts(rlx, runs, words, expected):
    assert listed(rlx, *words.split()) == expected


@pytest.mark.parametrize("command", ["status", "plot", "report"])
def test_a_filter_that_finds_nothing_lists_the_existing_values(rlx, runs, command):
    assert "The values of algo are: ppo, a2c." in rlx(command, "outputs", "algo=sac").err
    outcome = rlx(command, "outputs", "algo.learning_rat=1")
    assert outcome.code == 2 and "Did you mean algo.learning_rate?" in outcome.err


def test_report_filters_and_leaves_out_logs_without_settings(rlx, runs):
    sb3_log(runs / "other" / "0.monitor.csv", [1])
    (section,) = json.loads(rlx("report", runs, "algo=a2c", "format=json").out)["environments"]
    assert [group["final_score"] for group in section["groups"]] == [7]
    assert "record no settings" in rlx("report", runs / "other", "algo=a2c").err


def test_status_fits_and_shows_shared_settings_once(rlx, runs):
    table = rlx("status").out
    assert max(map(len, table.splitlines())) <= 100
    assert [table.count(word) for word in (*SHARED, "10-30-06-gprt")] == [1] * 4
    assert "algo.learning_rate=0.000123\n" in table and "name=base line tags=[paper,v2]" in table


def test_a_run_that_is_about_to_train_is_starting(rlx, tmp_path):
    run = rlx_run(tmp_path / "outputs" / "0", [], state="interrupted", total_timesteps=9)
    with run.starting():
        assert listed(rlx, "state=starting") == "0"
    assert listed(rlx, "state=interrupted") == "0"


def labels_of(path):
    return [(group.label, len(group.runs)) for group in group_runs(load_runs([path]))]


def test_labels_are_rounded_and_leave_out_what_does_not_alter_training(tmp_path):
    for at, rate in enumerate([0.00012345678, 0.00012345678, 0.00012389]):
        keys = {"hardware": {"threads": at}, "checkpoint": {"every": at}, "tags": [str(at)]}
        named(tmp_path / str(at), seed=at, rate=rate, name=f"run{at}", **keys)
    assert labels_of(tmp_path) == [("learning_rate=0.000123", 2), ("learning_rate=0.000124", 1)]


def test_names_label_groups_and_separate_otherwise_equal_runs(tmp_path):
    for name, rate in ("slow", 1e-4), ("quick", 1e-3):
        named(tmp_path / "one" / name, rate=rate, name=name)
        named(tmp_path / "two" / name, name=name)
    assert labels_of(tmp_path / "one") == [("quick", 1), ("slow", 1)]
    assert labels_of(tmp_path / "two") == [("quick, ppo", 1), ("slow, ppo", 1)]


def test_rounding_keeps_texts_apart_and_leaves_other_digits_alone():
    texts = ["lin_0.00030001", "lin_0.00030002", "g=0.99995123 v1.23456 10.0.0.12345 1.23456e-05"]
    assert list(rounded_numbers(texts[:2]).values()) == texts[:2]
    assert rounded_numbers(texts[2:])[texts[2]] == "g=0.999951 v1.23456 10.0.0.12345 1.23e-05"


def test_train_help_groups_the_keys_and_lists_the_chosen_algorithms(rlx, capsys):
    with pytest.raises(SystemExit):
        rlx("train", "algo=sac", "--help")
    text = capsys.readouterr().out
    assert "\nEvaluation:\n  eval.every=" in text and "logger.mlflow.tracking_uri" in text
    assert "algo.tau=" in text and "algo.clip_range" not in text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rlx re", ["record", "report", "resume"]),
        (
            "rlx train algo=sac algo.ta",
            ["algo.target_entropy=", "algo.target_update_interval=", "algo.tau="],
        ),
        ("rlx train env=LunarLander-", ["env=LunarLander-v3"]),
        ("rlx train normalize.obs=", ["normalize.obs=false", "normalize.obs=true"]),
        ("rlx report outputs format=l", ["format=latex"]),
        ("rlx eval run check", ["checkpoint="]),
        ("rlx resume run total", ["total_timesteps="]),
        ("rlx nothing a", []),
    ],
)
def test_completion_offers_commands_keys_and_values(line, expected):
    assert completions(line) == expected


@pytest.mark.long
@pytest.mark.parametrize("shell", ["bash --norc --noprofile", "zsh -f"])
def test_tab_completes_in_a_real_shell(tmp_path, shell):
    import pexpect

    name = shell.split()[0]
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    (tmp_path / "outputs").mkdir()
    script = subprocess.check_output([sys.executable, "-m", "rlx", "completion", name], text=True)
    setup = "autoload -U compinit; compinit -u -D\n" * (name == "zsh")
    (tmp_path / "setup").write_text(f"PATH={Path(sys.executable).parent}:$PATH\n{setup}{script}")
    terminal = pexpect.spawn(shell, cwd=tmp_path, encoding="utf-8", timeout=90)
    terminal.sendline("source ./setup")
    # Ctrl-A goes to the start of the line.
    terminal.sendline("rlx rep\toutp\t form\tla\t\x01echo GOT$((6 * 7)) ")
    terminal.expect(r"GOT42 rlx report outputs/? format=latex\r")
    terminal.close(force=True)
