"""Combines a rating model and a ranker into a recommender whose methods take user and item ids."""
