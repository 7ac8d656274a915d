"""Runs retrains with an injected fault: python fault_injection.py RECOMMENDER_NAME

Each line of standard input is "FAULT POINT", and starts one retrain, whose exit code is then printed.
FAULT is `kill` or `disk-full`. POINT is a method of MlflowClient, or the suffix of a store path that is about
to be committed. Each retrain runs in a forked process, so the imports are paid for only once.
"""

import os
import resource
import signal
import sys
import traceback

from mlflow import MlflowClient

import factorflow.tracking.model_io  # noqa: F401
from factorflow.pipelines.retrain.run import resolve_retrain_settings, run_retrain
from factorflow.storage.path import StoragePath


def inject_fault(fault):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # no file can grow, as on a full disk


def install_fault(fault, point):
    """Patches the method that `point` selects, so that it injects `fault` before it runs."""
    is_mlflow_call = hasattr(MlflowClient, point)
    owner, method_name = (MlflowClient, point) if is_mlflow_call else (StoragePath, "rename")
    method = getattr(owner, method_name)

    def call_with_fault(self, *args, **kwargs):
        if is_mlflow_call or str(args[0]).endswith(point):
            inject_fault(fault)
        return method(self, *args, **kwargs)

    setattr(owner, method_name, call_with_fault)


def run_retrain_with_fault(name, fault, point):
    """Runs one retrain of `name` in a child process, and returns its exit code."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        install_fault(fault, point)
        run_retrain(*resolve_retrain_settings({"name": name}))
        os._exit(0)
    except BaseException:
        traceback.print_exc(limit=-1)
        os._exit(1)


if __name__ == "__main__":
    for line in sys.stdin:
        print(run_retrain_with_fault(sys.argv[1], *line.split()), flush=True)
