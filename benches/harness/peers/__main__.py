"""Runs one peer in this process, and prints how long the query alone took."""

import importlib
import json
import resource
import sys
import time
from pathlib import Path

from harness.peers import Job

peer, dialect, shape, warm_up, pattern, output = sys.argv[1:]
job: Job = importlib.import_module(f"harness.peers.{peer}").start()
# Whatever a library sets up on first use is start-up too.
job(dialect, shape, warm_up, Path(output))
Path(output).unlink()
startup_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

began = time.perf_counter()
job(dialect, shape, pattern, Path(output))
print(json.dumps({"seconds": time.perf_counter() - began, "startup_rss": startup_rss}))
