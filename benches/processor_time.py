"""Counts the processor time of a job."""

import os
from collections.abc import Callable


def processor_seconds(job: Callable[[], object]) -> float:
    """The user and system time that `job` takes, in this process and in those that it starts and waits for."""

    def so_far() -> float:
        times = os.times()
        return times.user + times.system + times.children_user + times.children_system

    start = so_far()
    job()
    return so_far() - start
