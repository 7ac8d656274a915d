"""The HTTP server of `factorflow serve`, and its demonstration page."""
