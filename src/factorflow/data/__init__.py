"""Interactions in memory, and as an indexed sparse matrix that is partitioned into blocks on an engine."""
