"""Users' YAML files, as editors save them and as people type them."""

import pytest

from rlx.config import resolve
from rlx.config.sources import read_yaml
from rlx.config.words import hydra_spelling
from rlx.errors import InputError
from rlx.sweeps.search_space import dimension, space_overrides


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_values_are_read_as_they_were_meant(tmp_path, encoding):
    text = "site: Genève\r\nzip:\xa001234\r\nlap: 1:30.5\r\nbias: -.5\r\nrate: 1e-3\r\nn: 0\r\n"
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    numbers = {"bias": -0.5, "rate": 0.001, "n": 0}
    assert read_yaml(tmp_path / "a.yaml") == numbers | {
        "site": "Genève",
        "zip": "01234",
        "lap": "1:30.5",
    }


def test_a_package_line_counts_after_a_byte_order_mark_and_a_comment(tmp_path):
    (tmp_path / "env").mkdir()
    text = "# Mine\n---\n# @package _global_\nenv: {id: Acrobot-v1}\nn_envs: 010\n"
    (tmp_path / "env/mine.yaml").write_text(text, "utf-8-sig")
    config = resolve(["--config-dir", str(tmp_path), "env=mine"])
    assert (config.env.id, config.env.name, config.n_envs) == ("Acrobot-v1", "mine", 10)


def test_names_with_accents_are_several_choices(tmp_path):
    (tmp_path / "space.yaml").write_text("env.kwargs.site: [Genève, Bern]", "utf-8")
    (word,) = space_overrides([str(tmp_path / "space.yaml")], None)
    assert word == hydra_spelling("env.kwargs.site=Genève,Bern")
    assert len(dimension("site", word.partition("=")[2]).values) == 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("env/mine.yml", "id: Acrobot-v1", "Rename it to mine.yaml"),
        ("env/mine.yaml", "id: A-v1\nkwargs:\n\tpay: 1", "mine.yaml, line 3 is not valid YAML"),
        ("env/mine.yaml", "id: A-v1\nkwargs: {pay: {0: 5}}", "env.kwargs.pay has the key 0"),
        ("env/mine.yaml", "# @package _global_\nenv: pendulum", "override env: NAME"),
        ("mine.yaml", "seed: 1", r"defaults: \[config, _self_\]"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, text, message):
    (tmp_path / "env").mkdir()
    (tmp_path / name).write_text(text)
    choice = ["env=mine"] if "/" in name else ["--config-name", "mine"]
    with pytest.raises(InputError, match=message):
        resolve(["--config-dir", str(tmp_path), *choice])


def test_a_file_in_a_package_is_read_like_one_in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "lab_conf/hardware").mkdir(parents=True)
    (tmp_path / "lab_conf/__init__.py").touch()
    (tmp_path / "lab_conf/hardware/long.yaml").write_text("launcher: slurm\ntime: 12:00:00")
    monkeypatch.syspath_prepend(tmp_path)
    config = resolve(["hydra.searchpath=[pkg://lab_conf]", "hardware=long"])
    assert config.hardware.time == "12:00:00"


def test_a_missing_value_in_a_file_keeps_the_tuned_one(tmp_path):
    (tmp_path / "algo").mkdir()
    (tmp_path / "algo/mine.yaml").write_text("defaults: [ppo, _self_]\ngamma: ???")
    assert resolve([f"--config-dir={tmp_path}", "algo=mine"]).algo.gamma == 0.98


@pytest.mark.parametrize(
    ("word", "message"),
    [("+qqq=1", r"The keys are env, .*, stop\.$"), ("-sc", "rlx completion bash")],
)
def test_a_refusal_offers_only_what_works(word, message):
    with pytest.raises(InputError, match=message):
        resolve([word])
