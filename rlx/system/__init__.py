"""The operating system: child processes, signals, clocks, files, resources and the console."""
