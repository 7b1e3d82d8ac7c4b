import os
import shutil
import sys

import psutil
import pytest

from claude_restarter.system import processes


@pytest.fixture
def pidfd_support(monkeypatch):
    """Where Python has no `pidfd_open`, substitute a function that opens a descriptor too."""
    if not hasattr(os, "pidfd_open"):
        monkeypatch.setattr(os, "pidfd_open", lambda *_: os.open(os.devnull, os.O_RDONLY), raising=False)


def test_ps_warning_does_not_hide_listed_processes(sandbox, monkeypatch):
    source = f'#!/bin/sh\necho "your screen size is bogus" >&2\nexec {shutil.which("ps")} "$@"\n'
    program = sandbox.write_executable("ps", source)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: str(program))
    assert list(processes.read_terminal_statuses([os.getpid()])) == [os.getpid()]


def test_ps_failure_is_distinct_from_no_process(monkeypatch):
    monkeypatch.setattr(processes, "read_command_output", lambda _: "")
    assert processes.read_terminal_statuses([os.getpid()]) is None


def test_read_command_output_returns_stdout_and_provides_no_stdin():
    assert processes.read_command_output(["/bin/sh", "-c", "read -r line; echo out; echo error >&2"]) == "out"


def test_process_without_terminal_is_not_in_foreground(sandbox):
    process = sandbox.start_process("sleep", "60")
    assert not processes.read_terminal_statuses([process.pid, os.getpid()])[process.pid].is_foreground
    process.kill()
    process.wait()
    assert processes.read_terminal_statuses([process.pid]) == {}


def test_exit_watcher_detects_exit(sandbox):
    process = sandbox.start_process("sleep", "60")
    watcher = processes.ExitWatcher(process.pid)
    assert not watcher.has_exited()
    process.kill()
    assert watcher.has_exited(timeout_seconds=30)
    process.wait()
    watcher.close()
    assert watcher.has_exited() and processes.ExitWatcher(None).has_exited()


def test_closed_exit_watcher_leaks_no_descriptor(pidfd_support):
    descriptor_count = psutil.Process().num_fds()
    for _ in range(20):
        watcher = processes.ExitWatcher(os.getpid())
        watcher.close()
        watcher.close()
    assert psutil.Process().num_fds() <= descriptor_count


def test_kill_lock_holders_kills_only_matching_holder_and_leaks_no_descriptor(sandbox, pidfd_support):
    lock_path = sandbox.write_file("test.lock", "")
    source = "import sys, time; file = open(sys.argv[1]); print(flush=True); time.sleep(60)"
    holder, other = (
        sandbox.start_process(sys.executable, "-c", source, lock_path, name) for name in ("test_package", "editor")
    )
    assert holder.stdout.readline() and other.stdout.readline()
    descriptors = set(os.listdir("/dev/fd"))
    processes.kill_lock_holders([lock_path], "test_package")
    holder.wait(30)
    assert other.poll() is None
    assert set(os.listdir("/dev/fd")) <= descriptors
