from rlx.cli.main import console

console()
