"""Replacing `${...}` in a config by values.

OmegaConf does the work. This module adds two things: a secret from `${oc.env:NAME}` stays a
reference, and the keys that read `${seed}` are noted, so that a new seed can give them new values.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import DictConfig, ListConfig, Node, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from rlx.config.secrets import REFERENCE, concealed, stored_form
from rlx.errors import InputError


class Interpolator:
    """Turns the keys of an OmegaConf tree into plain values that hold no secret."""

    def __init__(self, tree: DictConfig) -> None:
        self._tree = tree
        self._current_key = ""
        self._seed: Any = None
        self._seed_reads = 0
        self._error: InputError | None = None
        self.from_seed: dict[str, Any] = {}  # each key that read the seed, as it was written

    def values(self, keys: list[str]) -> dict[str, Any]:
        """Return the values of some dotted keys."""
        found = {}
        with self._own_resolvers(), self._counting_seed_reads():
            for key in keys:
                path, _, name = key.rpartition(".")
                parent = OmegaConf.select(self._tree, path) if path else self._tree
                found[key] = concealed(self._value(parent, name, key, note_seed=key != "seed"), key)
        return found

    def _value(self, parent: Any, name: Any, key: str, *, note_seed: bool) -> Any:
        """Return the value of `parent[name]`, whose dotted key is `key`.

        `note_seed` is False inside a list or an interpolation, which is noted as a whole.
        """
        node = parent._get_node(name)
        is_container = OmegaConf.is_config(node) and not node._is_interpolation()
        written = OmegaConf.to_container(node, throw_on_missing=True) if is_container else None
        if is_container and "${" not in str(written):
            return written
        is_mapping = is_container and isinstance(node, DictConfig)
        self._current_key, reads_before = key, self._seed_reads
        value = parent[name]
        if isinstance(value, DictConfig):
            note_parts = note_seed and is_mapping
            value = {
                part: self._value(value, part, f"{key}.{part!s}", note_seed=note_parts)
                for part in value
            }
        elif isinstance(value, ListConfig):
            value = [self._value(value, index, key, note_seed=False) for index in range(len(value))]
        if note_seed and not is_mapping and self._seed_reads > reads_before:
            self.from_seed[key] = concealed(written if is_container else node._value(), key)
        return value

    @contextlib.contextmanager
    def _own_resolvers(self) -> Iterator[None]:
        """Swap OmegaConf's resolvers of environment variables for ones that keep references."""
        own: dict[str, Callable[..., Any]] = {
            "oc.env": self._read_variable,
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
            # OmegaConf wraps what a resolver raises, so `_read_variable` has kept its error.
            raise self._error or error from None
        finally:
            for name in own:
                del BaseContainer._resolvers[name]
            BaseContainer._resolvers.update(before)

    @contextlib.contextmanager
    def _counting_seed_reads(self) -> Iterator[None]:
        """Make `seed` an interpolation, so that every read of it, however indirect, is counted."""
        node: Any = self._tree._get_node("seed", validate_access=False)
        if node is None or OmegaConf.is_config(node):
            yield
            return
        self._current_key = "seed"
        written, self._seed = node._value(), self._tree.seed
        node._set_value("${rlx.seed:}")
        try:
            yield
        finally:
            node._set_value(written)

    def _read_seed(self) -> Any:
        self._seed_reads += 1
        return self._seed

    def _read_variable(self, name: str, *default: Any, _node_: Node) -> str | None:
        """Stand in for `oc.env`, and return a reference in place of a secret."""
        written_at = _node_._get_full_key(None)
        try:
            if name in os.environ:
                return stored_form(name, self._current_key, written_at)
            if not default:
                raise InputError(
                    f"{written_at} comes from the environment variable {name}, which is not set. "
                    f"Set it, and try again: export {name}=VALUE"
                )
            text = oc.env(name, *default)
            return text and stored_form(name, self._current_key, written_at, default=text)
        except InputError as error:
            self._error = error
            raise


def _decoded(text: Any, *, _parent_: Any, _node_: Node) -> Any:
    """Stand in for `oc.decode`, but leave a secret to be decoded when it is revealed."""
    if isinstance(text, str) and REFERENCE.search(text):
        return f"${{oc.decode:{text}}}"
    return oc.decode(text, _parent_, _node_)


def interpolate_stored(
    values: dict[str, Any], templates: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Resolve templates, such as {"name": "run-${seed}"}, against a stored config's values.

    Return the value of each template's key, and the templates that read the seed.
    """
    try:
        tree = OmegaConf.create(values)
        for key, template in templates.items():
            OmegaConf.update(tree, key, template, merge=False)
        interpolator = Interpolator(tree)
        return interpolator.values(list(templates)), interpolator.from_seed
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot work out {error.full_key}: {cause}. Give it a value.") from None
