"""Reinforcement-learning experiments from one command line."""
