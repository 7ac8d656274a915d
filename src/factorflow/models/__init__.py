"""Rating models and rankers, which operate on user and item indices."""
