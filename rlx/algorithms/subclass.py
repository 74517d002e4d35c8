"""Calling the constructor of a user's subclass, whatever its shape, and keeping its own defaults.

No signature shows a `setdefault` in the body, or a value that is hard-coded in the call of
`super().__init__`. So rlx calls the subclass with as little as it can, and stops it on its way into
SB3's constructor. What arrives there is the subclass's own.
"""

import contextlib
import functools
import inspect
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.rng import preserved_rng
from rlx.config.secrets import revealed
from rlx.errors import InputError
from rlx.system.redaction import holds_secret, watched_secrets

Arguments = dict[str, Any]

# The ways to call an algorithm, as (whether it is given a policy, whether by position).
_CALL_STYLES = ((False, False), (True, False), (False, True), (True, True))
_OTHER_NAMES = dict.fromkeys(["e", "environment", "envs", "venv", "vec_env", "train_env"], "env")
_OTHER_NAMES |= dict.fromkeys(
    ["p", "policy_class", "policy_cls", "policy_name", "policy_type"], "policy"
)
_NEEDED_TO_LOAD = ("policy_class", "policy_kwargs", "observation_space", "action_space")


class _Arrived(BaseException):
    """Ends a trial call. No `except Exception` of the user's can catch it."""


class SubclassConstructor:
    """The constructor of a subclass of `stock`, with the arguments that it cannot do without."""

    def __init__(
        self,
        cls: type[BaseAlgorithm],
        stock: type[BaseAlgorithm],
        env: VecEnv,
        kwargs: Arguments,
        value_of: Callable[[str], Any],
    ) -> None:
        """`kwargs` are `algo.kwargs`. `value_of` gives rlx's value of one of SB3's arguments."""
        self._cls, self._stock, self._value_of = cls, stock, value_of
        self._taken, self._stock_keys = keywords_of(cls), keywords_of(stock)
        self._given = kwargs | {"env": env}
        self._by_position = False
        self._names = self._other_names()
        self._arrived = self._find_call_style()

    @property
    def own_defaults(self) -> Arguments:
        """The values that the subclass itself gives to SB3's arguments."""
        found = _signature_defaults(self._cls, self._stock) | self._arrived
        usual = inspect.signature(self._stock.__init__).parameters
        return {
            key: value
            for key, value in found.items()
            if key in usual and key not in (*self._given, "seed", "device")
            # `policy_kwargs=None` is how a signature says that it has no value.
            if not (usual[key].default is None and (value is None or _is_same(value, {})))
        }

    def construct(self, arguments: Arguments) -> BaseAlgorithm:
        """Build the model. Any of the `arguments` that the subclass blocks go around it."""
        passed = {key: value for key, value in arguments.items() if self._can_pass(key, value)}

        def complete(arrived: Arguments) -> Arguments:
            for key, value in arguments.items():
                if key not in passed or key not in arrived:
                    arrived[key] = value
                elif key in self._arrived and key not in self._given:
                    arrived[key] = _insisting(value, arrived[key], self._arrived[key])
            return arrived

        with self._intercepting(complete):
            return self._call(self._given | passed)

    def _other_names(self) -> dict[str, str]:
        """What the subclass calls `policy` and `env`, if it has names of its own for them."""
        names: dict[str, str] = {}
        for name in sorted(required_keywords(self._cls) - self._stock_keys - self._given.keys()):
            free = {"policy", "env"} - required_keywords(self._cls) - names.keys()
            key = _OTHER_NAMES.get(name)
            if key not in free:
                raise InputError(
                    f"{self._cls.__name__} needs {name}. Add algo.kwargs.{name}=VALUE."
                )
            names[key] = name
        return names

    def _find_call_style(self) -> Arguments:
        """Settle how the subclass is called, and return what then arrives at SB3's constructor."""
        least = self._given | {
            key: self._value_of(key)
            for key in required_keywords(self._cls) & self._stock_keys - {"policy", "env"}
        }
        for needs_policy, self._by_position in _CALL_STYLES:
            self._given = least | ({"policy": self._value_of("policy")} if needs_policy else {})
            arrived = self._try_adding_missing_keys()
            if arrived.get("policy") is not None and arrived.get("env") is not None:
                return arrived
        # It fails, or never calls SB3's constructor. The usual call will show which.
        self._given, self._by_position = least, False
        if "policy" in self._taken:
            self._given["policy"] = self._value_of("policy")
        return {}

    def _try_adding_missing_keys(self) -> Arguments:
        """A subclass may read `kwargs["gamma"]`, and so need what its signature does not name."""
        while True:
            try:
                return self._try(self._given)
            except KeyError as error:
                key = str(error).strip("'")
                if key in self._given or key not in self._stock_keys:
                    return {}
                self._given[key] = self._value_of(key)
            except Exception:
                return {}

    def _can_pass(self, key: str, value: Any) -> bool:
        if key in self._given or key not in self._taken:
            return key in self._given
        if key in self._arrived:
            try:
                self._try(self._given | {key: value})
            except TypeError:  # it is hard-coded, and would be given twice
                return False
        return True

    def _try(self, keywords: Arguments) -> Arguments:
        """What arrives at SB3's constructor. It leaves no trace in the draws or the output."""

        def stop(arrived: Arguments) -> Arguments:
            raise _Arrived(arrived)

        try:
            with (
                self._intercepting(stop),
                preserved_rng(),
                warnings.catch_warnings(action="ignore"),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                self._call(_copied(keywords))
        except _Arrived as arrival:
            return arrival.args[0]
        return {}

    def _call(self, keywords: Arguments) -> BaseAlgorithm:
        keywords, positional = dict(keywords), []
        if self._by_position:
            positional = [keywords.pop(key) for key in ("policy", "env") if key in keywords]
        named = {self._names.get(key, key): value for key, value in keywords.items()}
        return self._cls(*positional, **named)

    @contextlib.contextmanager
    def _intercepting(self, change: Callable[[Arguments], Arguments]) -> Iterator[None]:
        """Inside the block, the arguments from the subclass pass through `change` on to SB3."""
        stock: Any = self._stock
        original = stock.__init__

        @functools.wraps(original)
        def intercept(model: BaseAlgorithm, /, *positional: Any, **keywords: Any) -> None:
            if type(model) is not self._cls:  # the subclass is building another model, a teacher
                return original(model, *positional, **keywords)
            bound = inspect.signature(original).bind_partial(model, *positional, **keywords)
            return original(model, **change(dict(list(bound.arguments.items())[1:])))

        stock.__init__ = intercept
        try:
            yield
        finally:
            stock.__init__ = original


def _insisting(wanted: Any, arrived: Any, own: Any) -> Any:
    """What the subclass made of a value, unless it put its own in that value's place."""
    if all(isinstance(each, dict) for each in (wanted, arrived, own)):
        return arrived | {
            key: _insisting(value, arrived[key], own.get(key)) if key in arrived else value
            for key, value in wanted.items()
        }
    return wanted if _is_same(arrived, own) else arrived


def _is_same(first: Any, second: Any) -> bool:
    """Each call makes its schedules and noise anew, and those have no `==`."""
    return first is second or _pickled(first) == _pickled(second) != b""


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception:
        return b""


def _copied(value: Any) -> Any:
    """Constructors pop from, and add to, the dicts and lists that they are given."""
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def keep_secrets_out_of_saves(model: Any) -> None:
    """Have `save` leave out the attributes that hold a secret. The constructor sets them again."""
    if not watched_secrets():
        return
    stock_excluded = model._excluded_save_params

    def excluded() -> list[str]:
        names = [*stock_excluded(), "_excluded_save_params"]
        networks = [name.split(".")[0] for each in model._get_torch_save_params() for name in each]
        saved = vars(model).keys() - {*names, *networks, *_NEEDED_TO_LOAD}
        return names + [name for name in saved if _has_secret(vars(model)[name])]

    model._excluded_save_params = excluded


def _has_secret(value: Any) -> bool:
    # Text from `revealed` pickles as a call of that function, but SB3 would write it as JSON.
    pickled = _pickled(value)
    return holds_secret(pickled) or revealed.__module__.encode() in pickled


def keywords_of(cls: type) -> set[str]:
    """The keywords that a class takes, following **kwargs upwards."""
    return {each.name for _, each in _parameters(cls) if each.kind is not each.POSITIONAL_ONLY}


def required_keywords(cls: type) -> set[str]:
    """The arguments that a class's own constructor has no default for."""
    first = next(base for base in cls.__mro__ if "__init__" in vars(base))
    own = (each for base, each in _parameters(cls) if base is first)
    return {each.name for each in own if each.default is each.empty}


def _signature_defaults(cls: type, stock: type) -> Arguments:
    own = [each for base, each in _parameters(cls) if base not in stock.__mro__]
    return {each.name: each.default for each in reversed(own) if each.default is not each.empty}


def _parameters(cls: type) -> Iterator[tuple[type, inspect.Parameter]]:
    """The named parameters of each constructor that **kwargs lead to, with its class."""
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
        variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        yield from ((base, each) for each in parameters if each.kind not in variable)
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            return
