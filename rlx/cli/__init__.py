"""The command line: argument parsing, exit codes and one thin module for each command."""
