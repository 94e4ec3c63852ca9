"""Runs a command, and writes its wall time and peak memory to a file.

A child's peak counts its parent's memory at the fork, so the parent is this bare script.
"""

import os
import sys
import time

report, *command = sys.argv[1:]
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
seconds = time.perf_counter() - began
os.write(os.open(report, os.O_WRONLY | os.O_CREAT), f"{seconds} {usage.ru_maxrss}".encode())
sys.exit(os.waitstatus_to_exitcode(status))
