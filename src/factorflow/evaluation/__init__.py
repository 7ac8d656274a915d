"""Rating and ranking metrics, baselines, significance tests, plots, and the report of a sweep."""
