"""Reading users' YAML files as they mean them, whichever editor saved them."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf, _utils

from rlx.errors import InputError
from rlx.system.text import decode

_STOCK_LOADER = _utils.get_yaml_loader
_INTEGER, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"


def read_yaml(path: Path) -> Any:
    """The contents of a file. As in OmegaConf, 1e-3 is a number and a key may stand only once."""
    return _parse(decode(path.read_bytes()), path)


def _loader(*arguments: Any, **options: Any) -> Any:
    loader = _STOCK_LOADER(*arguments, **options)  # a new class each time
    loader.add_constructor(_INTEGER, _construct_number)
    loader.add_constructor(_FLOAT, _construct_number)
    loader.add_implicit_resolver(_FLOAT, re.compile(r"[-+]\.\d+$"), list("-+"))
    return loader


def _parse(text: str, path: Path) -> Any:
    try:
        # Text that is copied from a web page has no-break spaces.
        return yaml.load(re.sub(r'^[^"\'\n]+', _with_plain_spaces, text, flags=re.M), _loader())
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(
            f"{path}{line} is not valid YAML: {problem}. Write `key: value` with a space after the "
            "colon, and indent with spaces."
        ) from None


def _with_plain_spaces(unquoted: re.Match[str]) -> str:
    return unquoted[0].replace("\N{NO-BREAK SPACE}", " ")


def _construct_number(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float | str:
    """YAML 1.1 reads 12:00:00 in base 60 and 010 in base 8. On the command line both are text."""
    if ":" in node.value or re.fullmatch(r"[-+]?0[\d_]+", node.value):
        return str(node.value)
    is_whole = node.tag == _INTEGER
    return loader.construct_yaml_int(node) if is_whole else loader.construct_yaml_float(node)


@contextlib.contextmanager
def reading_users_files() -> Iterator[None]:
    """Inside the block, Hydra reads the files of a folder as `read_yaml` does."""
    # Hydra runs its plugins' modules anew as it finds them, so an import would give another class.
    Plugins.instance()
    source: Any = SourcesRegistry.instance().resolve("file")
    before = source.load_config, _utils.get_yaml_loader
    source.load_config, _utils.get_yaml_loader = _load_config, _loader
    try:
        yield
    finally:
        source.load_config, _utils.get_yaml_loader = before


def _load_config(source: ConfigSource, config_path: str) -> ConfigResult:
    path = Path(source.path, source._normalize_file_name(config_path))
    try:
        text = decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from None
    contents = _parse(text, path)
    if not isinstance(contents, dict | list | None):
        raise InputError(f"{path} has no keys. Write a line for each, as `key: value`.")
    # Hydra would miss `# @package` after a comment or a `---`.
    top = itertools.takewhile(re.compile(r"\s*(#|---|$)").match, text.splitlines())
    header = "\n".join(line for line in top if re.match(r"\s*#\s*@package", line))
    return ConfigResult(
        config=OmegaConf.create({} if contents is None else contents),
        path=f"{source.scheme()}://{source.path}",
        provider=source.provider,
        header=source._get_header_dict(header),
    )
