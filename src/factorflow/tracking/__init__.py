"""Experiment tracking and the model registry. This is the only package that imports MLflow."""
