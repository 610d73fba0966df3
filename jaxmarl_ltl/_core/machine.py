"""How much of the host this process may use, within the limits of its job or container."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_bytes() -> int | None:
    """The least memory that the machine, the job and `ulimit` allow. None if that is unknown."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(ImportError):  # Windows has no such limits
        import resource

        own = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        limits += [limit for limit in own if limit != resource.RLIM_INFINITY]
    limits += [most for (most,) in _limits("memory", ["max"], ["limit_in_bytes"])]
    return min(limits, default=None)


def usable_cores() -> int:
    """The cores that it may run on, or fewer if it has a quota of their time."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _limits("cpu", ["max"], ["cfs_quota_us", "cfs_period_us"])
    return min([own or 1, *(math.ceil(time / period) for time, period in quotas if time > 0)])


def _limits(controller: str, in_v2: list[str], in_v1: list[str]) -> Iterator[list[int]]:
    """The numbers in the controller's files, for each of this process's cgroups and their parents.

    A group without a limit has no such files, or the word "max" in them.
    """
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, files = (_GROUPS / controller, in_v1) if controllers else (_GROUPS, in_v2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                texts = [(root / folder / f"{controller}.{file}").read_text() for file in files]
                yield [int(word) for text in texts for word in text.split()]
