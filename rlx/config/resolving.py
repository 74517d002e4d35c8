"""Resolving interpolations, so that secrets stay references and uses of the seed are known."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, ListConfig, Node, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from rlx.config.secrets import REFERENCE, concealed, stored_form
from rlx.config.validation import flatten
from rlx.errors import InputError


class Resolver:
    """Gives the plain values of a configuration's keys."""

    def __init__(self, config: DictConfig) -> None:
        self._config = config
        self._key = ""  # the one that is being resolved
        self._seed: Any = None
        self._seed_reads = 0
        self._error: InputError | None = None
        self.from_seed: dict[str, Any] = {}  # each key that read the seed, as it was written

    def values(self, keys: list[str]) -> dict[str, Any]:
        """The values of some dotted keys, with no secret in them."""
        found = {}
        with self._own_resolvers(), self._counting_seed_reads():
            for key in keys:
                path, _, name = key.rpartition(".")
                parent = OmegaConf.select(self._config, path) if path else self._config
                found[key] = concealed(self._value(parent, name, key, key != "seed"), key)
        return found

    def _value(self, parent: Any, name: Any, key: str, is_key: bool) -> Any:
        """`is_key` is false within a list or an interpolation, which counts as a whole."""
        node = parent._get_node(name)
        is_container = OmegaConf.is_config(node) and not node._is_interpolation()
        written = OmegaConf.to_container(node, throw_on_missing=True) if is_container else None
        if is_container and "${" not in str(written):
            return written
        is_group = is_container and isinstance(node, DictConfig)
        self._key, reads = key, self._seed_reads
        value = parent[name]
        if isinstance(value, DictConfig):
            has_keys = is_key and is_group
            value = {each: self._value(value, each, f"{key}.{each!s}", has_keys) for each in value}
        elif isinstance(value, ListConfig):
            value = [self._value(value, index, key, False) for index in range(len(value))]
        if is_key and not is_group and self._seed_reads > reads:
            self.from_seed[key] = concealed(written if is_container else node._value(), key)
        return value

    @contextlib.contextmanager
    def _own_resolvers(self) -> Iterator[None]:
        own: dict[str, Callable[..., Any]] = {
            "oc.env": self._variable,
            "oc.decode": _decoded,
            "rlx.env": lambda name, digest: f"${{rlx.env:{name},{digest}}}",
            "rlx.seed": self._read_seed,
        }
        before = dict(BaseContainer._resolvers)
        try:
            for name, function in own.items():
                OmegaConf.register_new_resolver(name, function, replace=True)
            yield
        except OmegaConfBaseException as error:
            # OmegaConf wraps whatever a resolver raises.
            raise self._error or error from None
        finally:
            for name in own:
                del BaseContainer._resolvers[name]
            BaseContainer._resolvers.update(before)

    @contextlib.contextmanager
    def _counting_seed_reads(self) -> Iterator[None]:
        node: Any = self._config._get_node("seed", validate_access=False)
        if node is None or OmegaConf.is_config(node):
            yield
            return
        self._key = "seed"
        written, self._seed = node._value(), self._config.seed
        node._set_value("${rlx.seed:}")
        try:
            yield
        finally:
            node._set_value(written)

    def _read_seed(self) -> Any:
        self._seed_reads += 1
        return self._seed

    def _variable(self, name: str, *default: Any, _node_: Node) -> str | None:
        written_at = _node_._get_full_key(None)
        try:
            if name in os.environ:
                return stored_form(name, self._key, written_at)
            if not default:
                raise InputError(
                    f"{written_at} comes from the environment variable {name}, which is not set. "
                    f"Set it, and try again: export {name}=VALUE"
                )
            text = oc.env(name, *default)
            return text and stored_form(name, self._key, written_at, default=text)
        except InputError as error:
            self._error = error
            raise


def _decoded(text: Any, *, _parent_: Any, _node_: Node) -> Any:
    if isinstance(text, str) and REFERENCE.search(text):
        return f"${{oc.decode:{text}}}"
    return oc.decode(text, _parent_, _node_)


def keys_from_seed(written: DictConfig) -> dict[str, Any]:
    """`from_seed` for a run from before that note, out of its configuration as Hydra saved it."""
    resolver, as_written = Resolver(written), OmegaConf.to_container(written)
    for key, text in flatten(cast(dict[str, Any], as_written)).items():
        if "${" in str(text) and not key.startswith("hydra."):
            try:
                resolver.values([key])
            except (InputError, OmegaConfBaseException):
                resolver.from_seed |= {key: text} if "seed}" in str(text) else {}
    return resolver.from_seed


def stored_keys_from_seed(run: Path) -> dict[str, Any] | None:
    """`keys_from_seed` of the .hydra/config.yaml in a run's folder; None if it has none."""
    try:
        text = (run / ".hydra/config.yaml").read_text(encoding="utf-8")
        return keys_from_seed(OmegaConf.create(text)) if re.search(r"\$\{.*seed", text) else {}  # type: ignore[arg-type]
    except (OSError, ValueError, yaml.YAMLError):
        return None


def resolved_again(
    values: dict[str, Any], written: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that some interpolations have among stored settings, and their `from_seed`."""
    try:
        config = OmegaConf.create(values)
        for key, value in written.items():
            OmegaConf.update(config, key, value, merge=False)
        resolver = Resolver(config)
        return resolver.values(list(written)), resolver.from_seed
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot work out {error.full_key}: {cause}. Give it a value.") from None
