"""The arguments of `rlx train`, and handing them to Hydra."""

import argparse
import contextlib
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from rlx.config.composition import (
    CONFIG_MODULE,
    CONFIG_NAME,
    VERSION_BASE,
    composing,
    hydra_set_aside,
    lenient,
    sharing_config_store,
    to_train_config,
)
from rlx.config.hydra_errors import explain
from rlx.config.overrides import (
    concealed_word,
    concealed_words,
    flag_error,
    warn_of_repeated_groups,
)
from rlx.config.resolving import Resolver
from rlx.config.schema import SECTIONS, TrainConfig
from rlx.config.secrets import REFERENCE
from rlx.config.validation import defaults
from rlx.errors import InputError

_SHORT = {"-m": "--multirun", "-r": "--run", "-c": "--cfg", "-p": "--package", "-i": "--info"}
_SHORT |= {"-cd": "--config-dir", "-cn": "--config-name", "-sc": "--shell-completion"}
_SWITCHES = ("--multirun", "--run", "--resolve", "--hydra-help", "--shell-completion", "--version")
_WITH_VALUE = ("--cfg", "--package", "--config-dir", "--config-name", "--info")


@dataclass(frozen=True)
class HydraCommand:
    """The words of `rlx train`, split into Hydra's flags and overrides."""

    typed: str
    flags: dict[str, str | None]
    overrides: list[str]

    @classmethod
    def parse(cls, arguments: list[str], command: str = "train") -> "HydraCommand":
        """Unlike Hydra's own parser, this takes flags between overrides."""
        flags: dict[str, str | None] = {}
        arguments = list(map(concealed_word, arguments))
        overrides, rest = [], list(arguments)
        while rest:
            argument = rest.pop(0)
            name, _, value = argument.partition("=")
            name = _SHORT.get(name, name)
            if not argument.startswith(("-", "~")) and "=" not in argument:
                raise _word_error(argument)
            if not argument.startswith("-"):
                overrides.append(lenient(argument))
            elif name in _SWITCHES:
                flags[name] = None
            elif name in _WITH_VALUE:
                takes_next = rest and not rest[0].startswith("-")
                if name == "--info" and rest and "=" in rest[0]:
                    takes_next = False
                flags[name] = value or (rest.pop(0) if takes_next else None)
            else:
                raise flag_error([argument, *rest], _common_keys())
        for name in _WITH_VALUE:
            if name != "--info" and flags.get(name, "") is None:
                raise InputError(f"{name} needs a value after it. See rlx train --help.")
        if "--resolve" in flags and "--cfg" not in flags:
            raise InputError("--resolve goes with --cfg. Add --cfg job.")
        warn_of_repeated_groups(overrides)
        return cls(shlex.join(["rlx", command, *arguments]), flags, overrides)

    @classmethod
    def of_line(cls, typed: str) -> "HydraCommand":
        """The command that a sweep has recorded."""
        _, command, *arguments = shlex.split(typed)
        return cls.parse(arguments, command)

    @property
    def config_name(self) -> str:
        """The primary configuration file."""
        return self.flags.get("--config-name") or CONFIG_NAME

    @property
    def only_shows(self) -> bool:
        """Whether a flag asks Hydra to print something in place of training."""
        shows = ("--cfg", "--info", "--hydra-help", "--shell-completion", "--version")
        return any(flag in self.flags for flag in shows)

    def repeating(self, overrides: list[str]) -> str:
        """The command that makes one job of this sweep alone."""
        files = [
            word
            for flag in ("--config-dir", "--config-name")
            if (value := self.flags.get(flag))
            for word in (flag, value)
        ]
        # A YAML file can make a sweep too, and its other settings are still needed.
        by_file = "--multirun" not in self.flags and self.typed.startswith("rlx train")
        by_file |= any("search=" in each for each in overrides)
        single = ["hydra.mode=RUN"] * by_file
        return shlex.join(["rlx", "train", *files, *overrides, *single])

    def run(self, task: Callable[[DictConfig], Any], *more_overrides: str) -> None:
        """Have Hydra run `task`, as its own command line would."""
        flags = self.flags
        spelled = [name if value is None else f"{name}={value}" for name, value in flags.items()]
        sys.argv = ["rlx train", *self.overrides, *more_overrides, *spelled]
        # Without this Hydra prints errors its own way and exits with 1.
        os.environ["HYDRA_FULL_ERROR"] = "1"
        with _unchecked_help_texts(), sharing_config_store():
            hydra.main(f"pkg://{CONFIG_MODULE}", CONFIG_NAME, VERSION_BASE)(task)()


def _unchecked_help_texts() -> contextlib.AbstractContextManager[Any]:
    """From Python 3.14, argparse refuses one of Hydra's, which is an object and no string."""
    if not hasattr(argparse.ArgumentParser, "_check_help"):
        return contextlib.nullcontext()
    from unittest import mock

    return mock.patch.object(argparse.ArgumentParser, "_check_help")


def compose_one_run(arguments: list[str]) -> tuple[DictConfig, TrainConfig, Path]:
    """Compose `rlx train`'s words inside another program, up to the run's settings and folder."""
    command = HydraCommand.parse(concealed_words(arguments))
    for flag in command.flags.keys() - {"--config-dir", "--config-name"}:
        raise InputError(f"{flag} is for the command line. For a sweep, call rlx.train in a loop.")
    with (
        hydra_set_aside(),
        composing(command.config_name, command.flags.get("--config-dir")) as composer,
    ):
        for override in command.overrides:
            if len(composer.choices(override)) != 1:
                raise InputError(f"{override} is several runs. Call rlx.train in a loop.")
        composed = composer.compose(command.overrides)
        return composed, to_train_config(composed), folder_of(composed, "hydra.run.dir")


def folder_of(composed: DictConfig, key: str) -> Path:
    """The folder that one of Hydra's keys resolves to. For a secret it has the variable's name."""
    try:
        return Path(REFERENCE.sub(r"\1", str(Resolver(composed).values([key])[key])))
    except OmegaConfBaseException as error:
        raise explain(error, None) from None


def folder_overrides(key: str, path: Path) -> list[str]:
    """Pin a folder whose name holds the time, so that Hydra uses the one that was claimed."""
    text = str(path.absolute()).replace("${", "\\${").replace("'", "\\'")
    # To write .hydra/, Hydra reads the path back, and would take ${x} in it for a key.
    return [f"{key}='{text}'", *["hydra.output_subdir=null"] * ("${" in text)]


def _word_error(word: str) -> InputError:
    remedy = "Write the whole of a value with spaces in quotes; `rlx train --help` lists the keys."
    if os.path.isfile(os.path.join(word, "run.json")):
        remedy = f"To continue that run: rlx resume {shlex.quote(word)}"
    elif os.sep in word or os.path.exists(word):
        remedy = "The run's folder is hydra.run.dir=FOLDER; your YAML files, --config-dir FOLDER."
    return InputError(f"Cannot read {word}: rlx train takes only key=value. {remedy}")


def _common_keys() -> list[str]:
    dotted = [f"{name}.{key}" for name, cls in SECTIONS.items() for key in defaults(cls)]
    return ["env", "algo", "hardware", *defaults(TrainConfig), *dotted]
