"""The same code has one description in every process, and any other code has another."""

import importlib
import json
import os
import subprocess
import sys
import textwrap

import pytest

from rlx.runs.python_code import describe_code
from rlx.system.user_code import source_digests

PRELUDE = """
import dataclasses, functools, os, threading, types
import numpy as np

class Shop:
    tax = 0.5
    def __init__(self, price=1, stock=None, api_key=None):
        self.price, self.stock = price, stock
    def build(self):
        return Shop(self.price * self.tax)

def maker(price):
    return lambda: Shop(price)
"""


def described(source, name="__main__"):
    scope = {"__name__": name}
    exec(PRELUDE + textwrap.dedent(source), scope)
    return describe_code(scope["made"], [], []).values


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("made = lambda: Shop(price=X)", "price"),
        ("made = lambda: Shop(X)", None),
        ("made = lambda: Shop(price=X if os else 0)", None),
        ("made = maker(X)", "price"),
        ("made = lambda price=X: Shop(price)", "price"),
        ("made = lambda *, price=X: Shop(price)", "price"),
        ("made = functools.partial(Shop, X)", "price"),
        ("made = functools.partial(functools.partial(Shop, stock=X), 3)", "stock"),
        ("made = functools.partial(lambda price: Shop(price=X), price=5)", None),
        ("import enum\nmade = maker(enum.Enum('Price', {'LOW': X}).LOW)", None),
        ("made = Shop(X).build", "self.price"),
        ("PRICE = X\nmade = lambda: Shop(PRICE)", "PRICE"),
        (
            "PRICE = X\nhelper = functools.cache(lambda: PRICE)\nmade = lambda: helper()",
            "helper.PRICE",
        ),
        ("class made(Shop): tax = X", "tax"),
        ("Shop.tax = X\nclass made(Shop): pass", "tax"),
        ("class made(Shop):\n  @property\n  def reward(self): return X", None),
        ("args = types.SimpleNamespace(price=X)\nmade = lambda: Shop(args.price)", None),
        ("@dataclasses.dataclass\nclass C: price: int\nmade = maker(C(X))", "price.price"),
        ("@dataclasses.dataclass(slots=True)\nclass C: price: int\nmade = maker(C(X))", None),
        ("made = maker({'a': {'b': X}})", "price.a.b"),
        ("made = maker({(0, 1): X})", None),
        ("made = maker(np.r_[np.zeros(2000), X, np.zeros(2000)])", None),
        ("made = maker([threading.Lock(), np.random.default_rng(X)])", None),
        ("import pandas as pd\nmade = maker(pd.DataFrame({'a': [0] * 99 + [X]}))", None),
        ("import torch\nmade = maker(torch.nn.Parameter(torch.full((99,), X.)))", None),
        ("loop = [X]\nloop.append(loop)\nmade = maker(loop)", None),
        ("os.environ['SHOP'] = 'X'\nmade = lambda: Shop(os.environ['SHOP'])", None),
    ],
)
def test_any_value_that_the_code_can_read_changes_its_description(source, key, monkeypatch):
    monkeypatch.setenv("SHOP", "")
    one, again, other = (described(source.replace("X", value)) for value in "112")
    assert one == again != other
    if key:
        assert (one[f"code.env.{key}"], other[f"code.env.{key}"]) == (1, 2)


def test_functions_that_call_each_other_are_each_described_once():
    layers = [
        f"a{n} = lambda: a{n + 1}() + b{n + 1}()\nb{n} = lambda: a{n + 1}() - b{n + 1}()\n"
        for n in range(60)
    ]
    source = "".join(layers) + "a60 = b60 = lambda: X\nmade = a0"
    one, again, other = (described(source.replace("X", value)) for value in "112")
    assert one == again != other


def test_an_object_that_cannot_be_described_equals_no_other():
    source = "made = maker(each for each in [1])"
    assert described(source) != described(source)


@pytest.mark.parametrize(
    "source",
    [
        "made = lambda: Shop(api_key='X')",
        "made = functools.partial(Shop, 1, None, 'X')",
        "k = 'X'\nmade = lambda: Shop(api_key=k)",
        "password = 'X'\nmade = lambda: Shop(password)",
        "made = maker({'broker': {'secret': 'X'}})",
        "os.environ['SHOP_TOKEN'] = 'X'\nmade = maker(os.environ['SHOP_TOKEN'])",
    ],
)
def test_a_secret_is_not_recorded_and_may_change(source, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "")
    one, other = (described(source.replace("X", text)) for text in ("swordfish", "opensesame"))
    assert one == other and "swordfish" not in json.dumps(one)


@pytest.mark.parametrize("text", ["https://me:swordfish@shop.test", "swordfish99"])
def test_a_text_that_may_be_a_secret_is_recorded_as_a_digest(text):
    one = described(f"made = maker({text!r})")
    assert "swordfish" not in json.dumps(one) and one != described("made = maker('other:1')")


def test_another_process_with_other_hashes_and_lines_gives_the_same_description(tmp_path):
    source = """
NAMES = {"ant", "bee", "cat", "dog", "eel"}
class Zoo(Shop):
    def build(self, costs={name: len(name) for name in NAMES}):
        "DOC"
        return [name in {"ant", "bee", "fox"} for name in NAMES], Shop(LINEprice=3)
from rlx.runs.python_code import describe_code
print(sorted(describe_code(lambda: Zoo(), [], []).values.items()))
"""
    found = []
    for number in 1, 2:
        own = source.replace("DOC", "text" * number).replace("LINE", "\n" * (number - 1))
        (script := tmp_path / f"script{number}.py").write_text("\n" * number + PRELUDE + own)
        variables = os.environ | {"PYTHONHASHSEED": str(number)}
        found.append(subprocess.check_output([sys.executable, script], env=variables))
    assert found[0] == found[1] and b"'code.env.Zoo.price', 3" in found[0]


FILES = {
    "maze/__init__.py": "register('Maze-v0', entry_point='maze.core:Maze')\n",
    "maze/core.py": "from .terms.pay import PAY\ndef step():\n    import maze_walls\n",
    "maze/terms/pay.py": "PAY = 1\n",
    "maze_walls.py": "WALLS = 3\n",
    "maze/plots.py": "COLOUR = 1\n",
}


@pytest.mark.parametrize(
    ("name", "edit", "counts"),
    [
        ("maze/core.py", "BONUS = 2\n{}", True),
        ("maze/terms/pay.py", "{}PAY = 2\n", True),
        ("maze_walls.py", "{}WALLS = 4\n", True),
        ("maze/plots.py", "{}COLOUR = 2\n", False),
        ("maze/core.py", '"""A maze."""\n\n# Why.\n{}', False),
        ("maze/core.py", "{}if __name__ == '__main__':\n    step()\n", False),
    ],
)
def test_the_source_of_a_module_is_all_that_it_imports(tmp_path, name, edit, counts):
    for path, text in FILES.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    before = source_digests(["maze"], str(tmp_path))
    (tmp_path / name).write_text(edit.format(FILES[name]))
    assert (source_digests(["maze"], str(tmp_path)) != before) == counts
    assert "maze" not in sys.modules


def test_a_module_that_was_edited_and_not_reloaded_is_neither_version(tmp_path, monkeypatch):
    def source():
        return source_digests(["stale_maze"], str(tmp_path))["stale_maze"]

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "stale_maze.py").write_text("PAY = 1\n")
    module, first = importlib.import_module("stale_maze"), source()
    (tmp_path / "stale_maze.py").write_text("PAY = 100\n")
    stale = source()
    importlib.reload(module)
    reloaded = source()
    del sys.modules["stale_maze"]
    assert first != stale != reloaded == source()
