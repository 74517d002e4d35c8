"""What `eval`, `record` and `export` share: finding the policy that their arguments name."""

import logging
import os
import re
from pathlib import Path

from rlx.config.overrides import parse_value
from rlx.errors import InputError
from rlx.evaluation.saved_policy import SavedPolicy
from rlx.runs.folder import RunFolder, is_checkpoint
from rlx.runs.policy_files import PolicyFiles
from rlx.system.console import short_path
from rlx.system.imports import look_for_modules_in

_ENV_WORD = re.compile(
    r"\+{0,2}((env|eval\.kwargs|algo\.policy_kwargs)(\.[\w.-]+)?"
    r"|eval\.n_envs|zoo|algo|algo\.policy|vecnormalize)="
)

log = logging.getLogger(__name__)


def split_env_words(arguments: list[str]) -> tuple[list[str], list[str]]:
    """The words that say which environment, or which variant of it, and the other arguments."""
    words = [each for each in arguments if _ENV_WORD.match(each) and not os.path.exists(each)]
    return words, [each for each in arguments if each not in words]


def _holds_only_archive(path: Path) -> bool:
    folder = RunFolder(path)
    is_rlxs = folder.exists() or folder.has_lost_record() or is_checkpoint(path)
    return folder.model.is_file() and not is_rlxs


def find_policy(paths: list[Path], which: str | int, env_words: list[str]) -> SavedPolicy:
    """The policy of a run, of a checkpoint, or of an archive with its environment."""
    if len(paths) == 1 and _holds_only_archive(paths[0]):
        paths = [RunFolder(paths[0]).model]
    if len(paths) != 1 or not paths[0].is_file():
        texts = dict(word.lstrip("+").split("=", 1) for word in env_words)
        changes = {key: parse_value(key, text) for key, text in texts.items()}
        return SavedPolicy.of_run(paths, which).under(changes)
    (model,), folder = paths, RunFolder(paths[0].parent)
    if which != "latest":
        raise InputError(f"checkpoint={which} is for a run. Leave it out, or name the run.")
    is_runs = model == folder.model and (folder.exists() or is_checkpoint(folder.path))
    if is_runs and not any(re.match(r"\+*env(\.id)?=", word) for word in env_words):
        return find_policy([folder.path], which, env_words)
    if any(re.match(r"\+*env[.=]", word) for word in env_words):
        from rlx.config.composition import composing, lenient, to_train_config

        look_for_modules_in(os.getcwd())
        keys = [word for word in env_words if not word.startswith("vecnormalize=")]
        with composing("config", None) as composer:
            config = to_train_config(composer.compose([lenient(word) for word in keys]))
        named = [word.partition("=")[2] for word in env_words if word not in keys]
        files = PolicyFiles.of_archive(model, named[-1] if named else None, os.getcwd())
        if files.normalizer:
            log.info("Normalising with %s.", short_path(files.normalizer))
        return SavedPolicy.of_archive(files, config)
    raise InputError(f"{model} does not say what it was trained on. Add env=NAME, or env=ID.")
