"""The owner of the store: its layout, typed documents, run directories, snapshots and locks."""
