"""Evaluates a grid of settings on one dataset, and selects the best by a validation metric."""
