"""Clears up after an embedded Ray whose driver was killed: `python janitor.py DRIVER_PID RAYLET_PID FOLDER`.

Ray's agents would stay for a minute, trying to report to a head that is gone. This runs by path, so as to stay small.
"""

import os
import shutil
import sys
import time
from contextlib import suppress

import psutil


def main(driver: int, raylet: int, folder: str) -> None:
    """Note the raylet's descendants while the driver lives, since they lose that parent when it dies."""
    known: set[psutil.Process] = set()
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(raylet)  # only once: unlike its pid, this never comes to mean another process
        while os.getppid() == driver:
            known = {*filter(psutil.Process.is_running, known), *parent.children(recursive=True)}
            time.sleep(1)
    while os.getppid() == driver:  # the raylet has died first
        time.sleep(1)
    for process in known:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
