import subprocess
import sys
from pathlib import Path


def test_killed_savers_and_collectors_lose_nothing_and_leave_nothing():
    done = subprocess.run(
        [sys.executable, "-m", "tests.store.kills", "24"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert "24 kills, and no checkpoint lost" in done.stdout
