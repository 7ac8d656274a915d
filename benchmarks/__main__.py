"""Runs benchmarks: python -m benchmarks [NAME...]

Each NAME is a module in this directory with a `main` function. Run them on an otherwise idle machine.
"""

import importlib
import sys

from benchmarks import harness

for name in sys.argv[1:] or ["training"]:
    print(f"\n## {name}", flush=True)
    importlib.import_module(f"benchmarks.{name}").main()
sys.exit(f"\nMissed: {'; '.join(harness.missed_targets)}" if harness.missed_targets else 0)
