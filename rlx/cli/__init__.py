"""The command line. main.py picks a command, and commands/ has one module for each."""
