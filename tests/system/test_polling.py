"""`Poller` and the pipes. The clock is simulated, so no test depends on elapsed time."""

import os
from operator import attrgetter
from types import SimpleNamespace

import pytest

from claude_restarter.system import polling
from claude_restarter.system.polling import PipeListener, Poller, PollSources, WatchedPath, write_pipe


@pytest.fixture
def clock(monkeypatch):
    """Return a clock that advances by the timeout of each wait in which no descriptor is readable."""
    clock = SimpleNamespace(wall_time=1000.0, monotonic_time=0.0, pending_jump_seconds=0)
    wait_readable = polling.wait_readable

    def simulate_wait(descriptors, timeout_seconds):
        if not (readable := wait_readable(descriptors, 0)):
            clock.monotonic_time += timeout_seconds
            clock.wall_time += timeout_seconds + clock.pending_jump_seconds
            clock.pending_jump_seconds = 0
        return readable

    fake_time = SimpleNamespace(time=lambda: clock.wall_time, monotonic=lambda: clock.monotonic_time)
    monkeypatch.setattr(polling, "time", fake_time)
    monkeypatch.setattr(polling, "wait_readable", simulate_wait)
    return clock


@pytest.fixture
def listener(tmp_path):
    listener = PipeListener(tmp_path / "test.pipe")
    yield listener
    listener.close()


def test_poll_without_change_ends_at_deadline(clock):
    poller = Poller()
    assert poller.wait_for_change(PollSources(deadline=1012), 5) == set()
    assert (clock.wall_time, poller.take_clock_jump()) == (1012, 0)


def test_change_between_polls_is_reported_once(clock, tmp_path):
    poller, path = Poller(), tmp_path / "file"
    content, inode = WatchedPath(path), WatchedPath(path, attrgetter("st_ino"))

    def poll_changes():
        return poller.wait_for_change(PollSources([content, inode], deadline=clock.wall_time + 60), 5)

    assert poll_changes() == {content, inode}  # Newly watched.
    assert poll_changes() == set()
    path.write_text("a")
    assert poll_changes() == {content, inode}
    path.write_text("ab")
    assert poll_changes() == {content}
    path.unlink()
    assert (poll_changes(), poll_changes()) == ({content, inode}, set())


def test_readable_descriptor_ends_poll(clock, listener):
    assert write_pipe(listener.path, b"x")
    Poller().wait_for_change(PollSources(descriptors=[listener.descriptor], deadline=2000), 5)
    assert clock.monotonic_time == 0


@pytest.mark.parametrize("jump_seconds", [3600, -3600])
def test_clock_jump_ends_poll_and_is_reported_once(clock, jump_seconds):
    poller, clock.pending_jump_seconds = Poller(), jump_seconds
    poller.wait_for_change(PollSources(deadline=100_000), 5)
    assert (clock.monotonic_time, poller.take_clock_jump(), poller.take_clock_jump()) == (5, jump_seconds, 0)


@pytest.mark.parametrize(
    ("wall_seconds", "monotonic_seconds", "expected"),
    [(6, 5, 0), (600, 600, 600 - polling.MAX_TICK_SECONDS)],
    ids=["drift", "frozen process"],
)
def test_frozen_process_counts_as_clock_jump_and_drift_does_not(clock, wall_seconds, monotonic_seconds, expected):
    poller = Poller()
    clock.wall_time += wall_seconds
    clock.monotonic_time += monotonic_seconds
    assert poller.take_clock_jump() == expected


@pytest.mark.parametrize(("ends_poll", "expected_seconds"), [(True, 0), (False, 12)])
def test_dispatcher_decides_whether_its_data_ends_poll(clock, listener, ends_poll, expected_seconds):
    chunks = []

    def handle_read():
        chunks.append(os.read(listener.descriptor, 100))
        return ends_poll

    dispatcher = SimpleNamespace(descriptor=listener.descriptor, paused_until=0, handle_read=handle_read)
    write_pipe(listener.path, b"data")
    Poller().wait_for_change(PollSources(deadline=1012, dispatcher=dispatcher), 5)
    assert (chunks, clock.monotonic_time) == ([b"data"], expected_seconds)


def test_paused_dispatcher_is_not_read_before_pause_ends(clock, listener):
    dispatcher = SimpleNamespace(descriptor=listener.descriptor, paused_until=7, handle_read=lambda: True)
    write_pipe(listener.path, b"data")
    Poller().wait_for_change(PollSources(deadline=2000, dispatcher=dispatcher), 5)
    assert clock.monotonic_time == 7


def test_write_pipe_fails_without_listener(tmp_path):
    os.mkfifo(tmp_path / "stale.pipe")
    assert not write_pipe(tmp_path / "stale.pipe", b"x") and not write_pipe(tmp_path / "missing.pipe", b"x")
