"""`python -m rlx`, which is the same as the `rlx` command."""

from rlx.cli.main import console

console()
