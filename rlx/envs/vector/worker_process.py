# MOVED
# ruff: noqa

