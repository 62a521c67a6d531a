"""Runs the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys

ALL = [
    "limits",
    "manager",
    "chart",
    "interfaces",
    "dcp",
    "busy",
    "sharing",
    "deltas",
    "bucket",
    "scale",
]

for name in sys.argv[1:] or ALL:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
