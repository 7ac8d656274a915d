"""The process that an executor starts in place of `pyspark.daemon`, and forks its Python workers from."""

import importlib

from factorflow.engine import compat
from factorflow.runtime import tune_garbage_collector

# A core can have several workers, and each would spend seconds importing these.
PRELOADED_MODULES = ("pandas", "pyarrow.parquet", "factorflow.api", "factorflow.engine.spark")

if __name__ == "__main__":
    tune_garbage_collector()
    compat.prefer_installed_pyspark()
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    import numba

    numba.njit(lambda: None)()  # initialises Numba's compiler, which a worker's first kernel call would do
    compat.run_worker_daemon()
