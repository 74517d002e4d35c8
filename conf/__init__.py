"""Hydra's configuration groups, installed as rlx.conf."""
