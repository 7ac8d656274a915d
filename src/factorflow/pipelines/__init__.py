"""The steps of training runs, retrains, sweeps and maintenance, which the DAGs and the commands share."""
