"""Measures each public function with default settings, on small and large inputs, one process per input."""

import resource
import sys
import tempfile
import time

import factorflow
from benchmarks import harness
from benchmarks.scale import write_files
from factorflow.engine.local import LocalEngine
from factorflow.recommender.batch import write_recommendations
from factorflow.storage.path import StoragePath

SIZES = ("100k", "1m", "10m", "10m:shop")


def measure_functions(source):
    measurements = []

    def measure_call(label, function):
        started = time.perf_counter()
        result = function()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**30 if sys.platform == "darwin" else 2**20
        )
        measurements.append(f"{label} {time.perf_counter() - started:.3f} s ({peak:.2f} GiB)")
        return result

    with tempfile.TemporaryDirectory(prefix="factorflow-") as temporary_directory:
        train, test = measure_call("read", lambda: factorflow.read_ratings(source)).split(0.8)
        model = measure_call("fit", lambda: factorflow.fit(train))
        measure_call("evaluate", lambda: factorflow.evaluate(model, test))
        measure_call("save", lambda: model.save(f"{temporary_directory}/model"))
        model = measure_call("load", lambda: factorflow.load(f"{temporary_directory}/model"))
        measure_call(
            "all recommendations",
            lambda: write_recommendations(
                model, LocalEngine(), StoragePath.parse(f"{temporary_directory}/lists")
            ),
        )
        pairs = test.batches[0].slice(0, 10_000).to_pandas()
        measure_call("predict 10,000", lambda: model.predict(pairs["user"], pairs["item"]))
        measure_call("fold in 1,000", lambda: model.fold_in(pairs[:1000]))
    print(", ".join(measurements))


def main():
    print("       In brackets: the process's peak memory so far.")
    with tempfile.TemporaryDirectory(prefix="factorflow-") as temporary_directory:
        for number, size in enumerate((SIZES[0], *SIZES)):  # the first round compiles
            files = write_files(size, f"{temporary_directory}/{number}")
            process = harness.run_process(sys.executable, "-m", "benchmarks.library", files)
            if number:
                print(f"       {size}: {process.stdout.strip()}", flush=True)


if __name__ == "__main__":
    measure_functions(sys.argv[1])
