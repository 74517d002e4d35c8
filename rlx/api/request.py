"""Turning the arguments of a Python call into the words of a command, and those into a config.

    request = Request.of(["seed=1"], env=Tank, env_kwargs={"inflow": frame}, keys={"algo": "ppo"})
    config = request.resolve().config

Call both inside `leaving_process_unchanged`. values.py writes the value of each keyword.
"""

import dataclasses
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from rlx.config.schema import traits_of
from rlx.config.secrets import forget_held_secrets
from rlx.config.words import concealed_word, key_of
from rlx.errors import InputError

if TYPE_CHECKING:
    import gymnasium as gym
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import VecEnv

    from rlx.config.resolver import Resolved
    from rlx.launch.caller import PythonCall

PathLike: TypeAlias = str | os.PathLike[str]
Simulator: TypeAlias = "gym.vector.VectorEnv[Any, Any, Any] | VecEnv"
EnvFactory: TypeAlias = "Callable[..., gym.Env[Any, Any] | Simulator] | Simulator"
Env: TypeAlias = "str | EnvFactory"  # a string is an id or a preset
Callbacks: TypeAlias = "BaseCallback | Sequence[BaseCallback]"
Keys: TypeAlias = Mapping[str, object]


@dataclass(frozen=True)
class Request:
    """A call's arguments: as key=value words, and the objects that no word stands for."""

    words: list[str]  # without secrets
    factory: "Callable[..., Any] | None" = None  # `env=`, unless that is a name
    callbacks: "list[BaseCallback] | None" = None
    modules: Sequence[str] = ()  # the user's modules that the objects in `words` come from

    @classmethod
    def of(
        cls,
        words: Sequence[object] = (),
        *,
        env: "Env | Sequence[str] | None" = None,
        env_kwargs: Keys | Sequence[Keys] | None = None,
        config: Keys | None = None,
        callbacks: "Callbacks | None" = None,
        keys: Keys | None = None,
        is_sweep: bool = False,
    ) -> "Request":
        """Read a call's arguments. `keys` are its other keywords, such as `algo`.

        With `is_sweep`, a list or a range stands for several values of its key.
        """
        from rlx.api.values import ValueWriter

        forget_held_secrets()
        typed, writer = _checked_words(words), ValueWriter(is_sweep)
        factory = None if env is None or _is_name(env, is_sweep) else _as_factory(env)
        pairs = [("env", env)] if env is not None and factory is None else []
        pairs += _dotted(keys or {})
        for name, values in ("env_kwargs", env_kwargs), ("config", config):
            is_swept = is_sweep and name == "env_kwargs" and isinstance(values, list)
            if not (isinstance(values, Mapping | None) or is_swept):
                raise InputError(f"{name}= takes a dict, and got a {type(values).__name__}.")
        pairs += _dotted({"env.kwargs": env_kwargs or {}})
        pairs += _dotted(config or {})
        _refuse_repeats([key_of(word) for word in typed], [key for key, _ in pairs])
        all_words = [*typed, *(word for key, value in pairs for word in writer.words(key, value))]
        concealed = [concealed_word(word) for word in all_words]
        return cls(concealed, factory, _as_list(callbacks), sorted(writer.modules))

    @property
    def python(self) -> "PythonCall":
        """The objects, as rlx.launch takes them."""
        from rlx.launch.caller import PythonCall

        return PythonCall(self.factory, self.callbacks, self.modules)

    @property
    def words_of_new_run(self) -> list[str]:
        """The words, after those that stand for `factory`."""
        if self.factory is None:
            return list(self.words)
        from rlx.envs.families.gym import factory_name

        name = factory_name(self.factory)
        for word in self.words:
            if re.match(r"env(\.id)?=", word):
                raise InputError(f"Both {word} and env={name} name an environment. Leave one out.")
        return ["env=gym", f"env.id='{name}'", *self.words]

    @property
    def texts(self) -> dict[str, str]:
        """The text of each key's value, as a resume and a fork take them."""
        texts = {}
        for word in self.words:
            key, equals, text = word.partition("=")
            if not equals:
                raise InputError(f"Cannot read {word}. Keys are written key=value.")
            texts[key.lstrip("+")] = text
        return texts

    def command(self, *start: str) -> str:
        """Return the command line that a run records for this call."""
        return shlex.join(["rlx", *start, *self.words])

    def with_words(self, *words: str) -> "Request":
        """Return the request with more words at its end."""
        return dataclasses.replace(self, words=[*self.words, *words])

    def resolve(self, *, for_training: bool = False) -> "Resolved":
        """Resolve the request as one new run. Any process can build the config's environment.

        `for_training` tries the environment, and adds the values of the general recipe.
        """
        from rlx.config.resolver import resolve_one_run

        python = self.python
        inspect = python.inspect_task if for_training else None
        resolved = resolve_one_run(self.words_of_new_run, inspect)
        factory = python.with_registered_env(resolved.draft).pickled_env()
        return dataclasses.replace(resolved, factory=factory)


def _checked_words(words: Sequence[object]) -> list[str]:
    """Return the words as strings. Raise for an argument that is not exactly one word."""
    checked = []
    for word in words:
        if not isinstance(word, str | os.PathLike):
            remedy = "Pass each as a string, such as 'algo=ppo', and an environment as env=."
            raise InputError(f"{word!r} is not a word. {remedy}")
        if re.match(r"[\w.+]+=[^\s'\"\[{]*\s+[\w.+]+=", os.fspath(word)):
            raise InputError(f"{word!r} is several words. Pass each as an argument of its own.")
        checked.append(os.fspath(word))
    return checked


def _dotted(values: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield nested values under dotted keys. A dict for a free-form key, as env.kwargs, is one."""
    for name, value in values.items():
        if not isinstance(name, str) or not re.fullmatch(r"[+~]*[\w./@-]+", name):
            raise InputError(f"{prefix}{name!r} is not a key. Keys are names, such as algo.gamma.")
        key = prefix + name
        if isinstance(value, Mapping) and not traits_of(key).free_form:
            yield from _dotted(value, f"{key}.")
        else:
            yield key, value


def _refuse_repeats(in_words: list[str], in_keywords: list[str]) -> None:
    for index, key in enumerate(in_keywords):
        if key in (*in_words, *in_keywords[:index]) and not traits_of(key).free_form:
            raise InputError(f"{key} is given twice. Leave one out.")


def _is_name(env: object, is_sweep: bool) -> bool:
    """Return True if `env=` is an id or a preset, or in a sweep a list of those."""
    if is_sweep and isinstance(env, list | tuple):
        if not all(isinstance(name, str) for name in env):
            raise InputError(
                "A list for env= takes ids and presets. For several classes or functions, make "
                "one call for each."
            )
        return True
    return isinstance(env, str)


def _as_factory(env: object) -> Callable[..., Any]:
    from rlx.envs.families.gym import as_factory

    return as_factory(env)


def _as_list(callbacks: "Callbacks | None") -> "list[BaseCallback] | None":
    if callbacks is None:
        return None
    return list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
