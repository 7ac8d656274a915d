"""The `factorflow` command line."""
