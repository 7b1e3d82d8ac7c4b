"""CPU time and memory of a set of processes, accounted by a dedicated cgroup.

The kernel sums the scheduler's nanoseconds and reports microseconds. That includes every thread, every later child
(running or exited) and a process that execs. It requires Linux with cgroup v2, and permission to create a child
cgroup: run as root, or under `systemd-run --user --scope`.
"""

import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from support.sandbox import wait_until


def get_current_cgroup():
    mount_point = next(
        partition.mountpoint for partition in psutil.disk_partitions(all=True) if partition.fstype == "cgroup2"
    )
    return Path(mount_point + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


class ResourceMeter:
    def __init__(self, processes):
        self._cgroup = Path(tempfile.mkdtemp(prefix="benchmark-", dir=get_current_cgroup()))
        _move_to_cgroup([process.pid for process in processes], self._cgroup)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        wait_until(self._release_processes)
        self._cgroup.rmdir()

    def read_cpu_ms(self):
        counters = dict(map(str.split, (self._cgroup / "cpu.stat").read_text().splitlines()))
        return int(counters["usage_usec"]) / 1000

    def read_rss_mb(self):
        total_bytes = 0
        for pid in self._list_pids():
            with suppress(psutil.NoSuchProcess):
                total_bytes += psutil.Process(pid).memory_info().rss
        return total_bytes / 1e6

    def _list_pids(self):
        return list(map(int, (self._cgroup / "cgroup.procs").read_text().split()))

    def _release_processes(self):
        """Move the processes to the parent cgroup, and return whether none is left."""
        _move_to_cgroup(self._list_pids(), self._cgroup.parent)
        return not self._list_pids()


def _move_to_cgroup(pids, cgroup):
    for pid in pids:
        with suppress(ProcessLookupError):
            (cgroup / "cgroup.procs").write_text(str(pid))
