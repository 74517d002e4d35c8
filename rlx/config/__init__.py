"""The typed schema and its validation."""
