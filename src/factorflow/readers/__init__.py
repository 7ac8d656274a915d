"""Reads ratings and features from files, URLs, databases and in-memory tables, and validates them."""
