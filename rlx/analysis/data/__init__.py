"""From Monitor logs to runs, groups and tables of episodes."""
