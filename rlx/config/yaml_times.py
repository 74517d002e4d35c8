"""Keeping `time: 12:00:00` as it is written. YAML 1.1 would read it in base 60, as 43200."""

import contextlib
from collections.abc import Iterator
from typing import Any

import yaml
from omegaconf import _utils


@contextlib.contextmanager
def times_as_text() -> Iterator[None]:
    """Inside the block, the files that Hydra reads have no numbers in base 60."""
    stock = _utils.get_yaml_loader

    def get_loader(*arguments: Any, **options: Any) -> Any:
        loader = stock(*arguments, **options)  # a new class each time
        loader.add_constructor("tag:yaml.org,2002:int", _construct_integer)
        return loader

    _utils.get_yaml_loader = get_loader
    try:
        yield
    finally:
        _utils.get_yaml_loader = stock


def _construct_integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    return str(node.value) if ":" in node.value else loader.construct_yaml_int(node)
