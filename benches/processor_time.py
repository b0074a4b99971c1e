"""Counts the processor time of a job."""

import resource
from collections.abc import Callable


def processor_seconds(job: Callable[[], object]) -> float:
    """The user and system time that `job` takes, in this process and in those that it starts and waits for."""

    def so_far() -> float:
        usages = map(resource.getrusage, [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN])
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    start = so_far()
    job()
    return so_far() - start
