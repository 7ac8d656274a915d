"""The built-in rating models, one in each module."""
