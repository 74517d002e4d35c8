"""A secret reaches no file and no message, while a setting from a variable is still recorded."""

import functools
import io
import os
import pickle
import re
import zipfile

import pytest
from commands import contents, record

from rlx.config import resolve
from rlx.config.changes import changed_config, changed_keys, without_secrets
from rlx.config.hydra_job import storable
from rlx.config.resolver import Resolver, resolve_one_run
from rlx.config.schema import parse_config
from rlx.config.secrets import (
    looks_secret,
    masked,
    pickle_without_secrets,
    revealed,
    unpickle_with_secrets,
)
from rlx.config.words import Command
from rlx.errors import InputError
from rlx.system import redaction

SECRET = "xyzzy42q"

BROKER = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback

def check(key):
    if not key.startswith("xyzzy"):
        raise PermissionError(f"the key {key} is refused")

class Broker(CartPoleEnv):
    def __init__(self, api_key, **kwargs):
        super().__init__(**kwargs)
        check(api_key)
        self.api_key = api_key

    def state_dict(self):
        return {"api_key": self.api_key}

    def load_state_dict(self, state):
        vars(self).update(state)

class Signed(gym.Wrapper):
    def __init__(self, env, login):
        super().__init__(env)
        check(login)

class Trader(A2C):
    def __init__(self, *args, database, gamma=0.6, **kwargs):
        check(database.removeprefix("pg://me:"))
        self.database = database
        super().__init__(*args, gamma=gamma, **kwargs)

class Reporter(BaseCallback):
    def __init__(self, password):
        super().__init__()
        check(password)
        self.password = password

    def _on_step(self):
        if self.num_timesteps > 45:
            raise ConnectionError(f"{self.password} has expired")
        return True

gym.register("Broker-v0", Broker, max_episode_steps=20)
"""


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    """A process keeps the secrets that it has been given, so each test gets its own."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(redaction, "_variables", set())
    return os.environ


@pytest.fixture(scope="module")
def plain():
    return resolve([])


def files_with(text, folder):
    found = []
    for path, data in contents(folder).items():
        if zipfile.is_zipfile(io.BytesIO(data)):
            archive = zipfile.ZipFile(io.BytesIO(data))
            data = b"".join(map(archive.read, archive.namelist()))
        found += [path] if text.encode() in data or text in str(path) else []
    return found


@pytest.mark.parametrize("name", ["MY_KEY", "apiKey", "X-API-Key", "a.b.password", "DB_PASS"])
def test_the_name_of_a_secret_is_recognised(name):
    assert looks_secret(name)


@pytest.mark.parametrize("name", ["PWD", "monkey", "obs_key", "max_tokens", "password_file"])
def test_the_name_of_a_setting_is_not_taken_for_a_secret(name):
    assert not looks_secret(name)


def test_however_a_secret_is_written_only_the_users_code_gets_it(variables, tmp_path):
    variables |= {"VENUE_KEY": SECRET, "VENUE": SECRET, "LOGIN_SECRET": f"{{pw: {SECRET}}}"}
    written = {
        "a": ("${oc.env:VENUE_KEY}", SECRET),
        "b": ("Bearer ${oc.env:VENUE}", f"Bearer {SECRET}"),
        "c": ("${.a}!", f"{SECRET}!"),
        "d": ("${oc.decode:${oc.env:LOGIN_SECRET}}", {"pw": SECRET}),
        "e": (f"${{oc.env:VENUE_KEY,{SECRET}0}}", SECRET),
        "f": (f"${{oc.env:UNSET_KEY,{SECRET}1}}", f"{SECRET}1"),
        "g": (f"pg://me:{SECRET}@db:5432/x", f"pg://me:{SECRET}@db:5432/x"),
        "h": (f"https://h/feed?day=1&token={SECRET}", f"https://h/feed?day=1&token={SECRET}"),
        "i": (f"host=db password={SECRET}", f"host=db password={SECRET}"),
        "api_key": (SECRET, SECRET),
        "token": (SECRET, SECRET),
    }
    (tmp_path / "env").mkdir()
    lines = [f"  {key}: '{text}'" for key, (text, _) in written.items()]
    (tmp_path / "env/mine.yaml").write_text("\n".join(["id: CartPole-v1", "kwargs:", *lines]))
    words = [
        *("--config-dir", str(tmp_path), "env=mine", "logger=mlflow"),
        f"logger.mlflow.tracking_uri=https://me:{SECRET}@tracker",
        f"eval.kwargs={{credentials:{{user:me,phrase:{SECRET}}},password:987654}}",
        "hydra.run.dir=out/${hydra.job.override_dirname}",
    ]
    resolved = resolve_one_run(words)
    config, folder = resolved.config, resolved.folder("hydra.run.dir")
    stored = f"{config} {storable(resolved.tree)} {folder} {Command.parse(words)}"
    assert re.findall(f".{{60}}(?:{SECRET}|987654)", stored) == []
    config = parse_config(config.to_dict())
    kwargs = revealed(config.env.kwargs)
    assert kwargs == {key: value for key, (_, value) in written.items()}
    assert revealed(config.eval.kwargs)["password"] == 987654
    assert revealed(config.logger)["mlflow"]["tracking_uri"] == f"https://me:{SECRET}@tracker"
    del kwargs["d"]
    assert SECRET.encode() not in pickle.dumps(kwargs)
    assert pickle.loads(pickle.dumps(kwargs)) == kwargs


def test_what_a_launcher_pickles_has_no_secret_from_a_users_file(tmp_path):
    (tmp_path / "site").mkdir()
    text = f"# @package _global_\nhydra: {{job: {{env_set: {{API_KEY: {SECRET}}}}}}}"
    (tmp_path / "site/mine.yaml").write_text(text)
    loader = Resolver(Command.parse([f"--config-dir={tmp_path}"])).loader_for_launcher()
    tree = loader.load_configuration("config", ["+site=mine"])
    assert tree.hydra.job.env_set.API_KEY == SECRET
    assert SECRET.encode() not in pickle.dumps((loader, tree))


def test_what_a_launcher_pickles_has_no_secret_from_a_zoo_file(variables, tmp_path):
    (tmp_path / "zoo.yml").write_text(f"default: {{env_kwargs: {{api_key: {SECRET}}}}}")
    resolver = Resolver()
    config = resolver.resolve([f"zoo={tmp_path}/zoo.yml"]).config
    assert revealed(config.env.kwargs) == {"api_key": SECRET}
    assert SECRET.encode() not in pickle.dumps(resolver.loader_for_launcher())


def test_settings_are_stored_as_they_are(plain, variables):
    variables |= {
        "RATE": "2.5e-3",
        "PRICES": "/data/prices",
        "LAYERS": "[64, 64]",
        "WHO": "al",
    }
    keys = {
        "rate": "${oc.decode:${oc.env:RATE}}",
        "prices": "${oc.env:PRICES}/a",
        "layers": "${oc.decode:${oc.env:LAYERS}}",
        "api_key": "${oc.env:UNSET_KEY,null}",
        **(
            literal := {"obs_key": "cam_0", "key": "red", "token": "BTC", "feed": "http://h:80/a@b"}
        ),
    }
    config = changed_config(plain, {"env.kwargs": keys, "name": "${oc.env:WHO}"})
    from_variables = {"rate": 0.0025, "prices": "/data/prices/a", "layers": [64, 64]}
    assert config.env.kwargs == from_variables | {"api_key": None} | literal
    assert config.name == "al"


def test_text_that_may_be_a_secret_gets_a_digest_and_must_not_change(plain, variables):
    def with_mode(mode):
        variables["MODE"] = mode
        return changed_config(plain, {"env.kwargs.mode": "${oc.env:MODE}"})

    easy, again, hard = map(with_mode, ["easy", "easy", "hard"])
    assert masked(easy.to_dict()) == masked(again.to_dict()) != masked(hard.to_dict())
    with pytest.raises(InputError, match="MODE, which had another value"):
        revealed(easy.env.kwargs)
    variables["MY_SECRET"] = "hard"
    declared = changed_config(easy, {"env.kwargs.mode": "${oc.env:MY_SECRET}"})
    assert changed_keys(easy, declared) == []


def test_a_rotated_password_keeps_the_config_and_another_host_changes_it(plain, variables):
    def with_database(address):
        variables["DATABASE"] = address
        return changed_config(plain, {"env.kwargs.database": "${oc.env:DATABASE}"})

    first, rotated, moved = map(with_database, ["pg://me:a1@x", "pg://me:b2@x", "pg://me:b2@y"])
    assert first == rotated != moved


def test_an_old_run_keeps_its_secret_and_its_fork_does_not(plain):
    values = plain.to_dict()
    values["env"]["kwargs"] = {"api_key": SECRET}
    old = parse_config(values)
    assert revealed(changed_config(old, {"total_timesteps": 9}).env.kwargs) == {"api_key": SECRET}
    fork = without_secrets(old)
    assert SECRET not in f"{fork} {masked(values)}" and changed_keys(old, fork) == []
    assert revealed(fork.env.kwargs) == {"api_key": SECRET}


@pytest.mark.parametrize("key", ["name", "hardware.sbatch.export", "algo.policy_kwargs.login"])
def test_a_secret_is_refused_where_rlx_would_have_to_store_it(plain, variables, key):
    variables["VENUE_KEY"] = SECRET
    with pytest.raises(InputError, match=f"{key} is given what looks like a secret"):
        changed_config(plain, {key: "${oc.env:VENUE_KEY}"})


def test_a_function_from_python_is_stored_without_the_secrets_that_it_captured(variables):
    variables["VENUE_KEY"] = SECRET
    header = f"Bearer {variables['VENUE_KEY']}"
    factory = functools.partial(lambda password, pay: (header, password, pay), password="plugh77")
    stored = pickle_without_secrets(factory, "env.kwargs")
    assert SECRET.encode() not in stored and b"plugh77" not in stored
    variables["VENUE_KEY"] = "rotated9"
    assert unpickle_with_secrets(stored)(pay=2) == ("Bearer rotated9", "plugh77", 2)


@pytest.mark.long
def test_no_file_of_a_run_holds_a_secret_and_a_resume_reads_it_again(train, start, run, tmp_path):
    (tmp_path / "broker.py").write_text(BROKER)
    database = f"algo.kwargs.database=pg://me:{SECRET}@db"
    words = [
        *("env=broker:Broker-v0", "env.kwargs.api_key=${oc.env:VENUE_KEY}", "total_timesteps=40"),
        "env.wrappers=[{broker.Signed:{login:'${env.kwargs.api_key}'}}]",
        *("algo=a2c", "algo._target_=broker.Trader", database),
        *("callbacks.r._target_=broker.Reporter", "callbacks.r.password=${oc.env:VENUE_KEY}"),
    ]
    first = train(*words, VENUE_KEY=SECRET).wait()
    assert record(run)["config"]["algo"]["gamma"] == 0.6
    more = "resume", run, "total_timesteps=60", database
    assert "export VENUE_KEY=" in start(*more).wait(2).stderr
    rotated = start(*more, VENUE_KEY="xyzzy43r").wait(1)
    assert "${VENUE_KEY} has expired" in rotated.stderr
    assert "xyzzy4" not in first.stdout + first.stderr + rotated.stdout + rotated.stderr
    assert files_with("xyzzy4", run) == []
