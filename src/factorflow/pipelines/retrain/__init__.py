"""Scheduled retraining: ingest and validate new files, train a challenger, and promote it if it passes."""
