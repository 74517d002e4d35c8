"""Copying a run's folder to W&B or MLflow."""
