"""The built-in rankers, one in each module."""
