"""Days of limits, queues and killed monitors on a simulated clock. `run_simulation` asserts delivery and retention.

Each monitor is the product's own entry point, in a thread, with the plugin backend and the real store. These are
replaced: the clock, the start of a process, the watchdog's shell, Claude Code, and the poll's timer. Instead of a
`stat` every 5 s, a monitor wakes for its deadlines, its descriptors and its own Claude Code's files, and otherwise
every `poll_seconds`.
"""

import gc
import json
import math
import os
import random
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import psutil
import pytest
from store.fixtures import clear_path_caches

from claude_restarter import paths
from claude_restarter.backends import plugin as plugin_backend
from claude_restarter.install.plugin import install_plugin
from claude_restarter.launch import monitor as entry_points
from claude_restarter.launch import usage_hook
from claude_restarter.monitor import adoption, claude_processes, control, discovery, mod, supervisor
from claude_restarter.monitor.loop import Monitor
from claude_restarter.monitor.record_updates import MAX_HISTORY_LENGTH
from claude_restarter.monitor.reporter import Reporter
from claude_restarter.policy.timeline import MAX_MARK_COUNT, Mark
from claude_restarter.store import archive, database, logs, messages, quota, sessions
from claude_restarter.store.records import HistoryEntry
from claude_restarter.system import polling, processes
from claude_restarter.system.files import Lock
from support.scheduler import Scheduler
from support.simulated_claude import DAY_SECONDS, HOUR_SECONDS, Account, SimulatedClaude

START_TIME = 1_767_603_600  # 2026-01-05 09:00 UTC. It is in the past, so that the file system's times are all later.
ACTIVE_SECONDS = 12 * HOUR_SECONDS  # The user works for the first half of each day.
MAX_QUEUED_COUNT = 6
MAX_DELAY_SECONDS = HOUR_SECONDS  # After its stop has reset or its time has come, a message is overdue by then.
PRUNING_DELAY_SECONDS = 2 * DAY_SECONDS
MAX_MONITOR_OBJECT_COUNT = 650  # About 500 with a full queue and a pending resume.
MAX_SESSION_BLOCK_COUNT = 1500  # A full timeline and a full history, which take weeks to fill.
RETENTION_SECONDS = {
    "readings": quota.RETENTION_SECONDS,
    "archive": archive.RETENTION_SECONDS,
    "records": logs.RETENTION_SECONDS,
    "files": logs.RETENTION_SECONDS,
}
_UNCOUNTED_TYPES = (ModuleType, Enum, Mark, HistoryEntry, Lock)


@dataclass(frozen=True)
class Scenario:
    session_count: int = 30
    day_count: int = 7
    seed: int = 0
    daily_action_count: float = 3  # For each session: a prompt, up to three queued messages, or an exit.
    exit_probability: float = 0.12  # For each action.
    kill_probability: float = 0.05  # For each kill point that a monitor passes.
    poll_seconds: float = 3 * HOUR_SECONDS


class Simulation:
    """The user, the hooks and the operating system. The first session never exits, and its monitor is never killed."""

    def __init__(self, scenario):
        self.scenario, self.scheduler, self.counts = scenario, Scheduler(START_TIME), Counter()
        daily_turn_count = 1.6 * scenario.session_count * scenario.daily_action_count
        capacities = {"five_hour": math.ceil(daily_turn_count * 0.3), "seven_day": math.ceil(daily_turn_count * 6)}
        self.account, self._random = Account(capacities, START_TIME), random.Random(scenario.seed)
        self.claudes, self._monitors = [], {}  # The monitors are by process.
        self._overdue_times, self._warned_windows = {}, {}
        self._is_user_active, self._first_sample = True, None
        self.arrival_checksum = 0

    def patch_system(self, patch):
        scheduler, wait_for_change, wait_readable = (
            self.scheduler,
            polling.Poller.wait_for_change,
            polling.wait_readable,
        )
        run_loop = Monitor.run_loop

        def poll_sources(poller, sources, interval_seconds):
            self._pass_kill_point("in a poll")
            scheduler.block_until(sources.deadline, sources.descriptors)
            return wait_for_change(poller, polling.PollSources(sources.paths, (), 0), 0)

        def register_loop(monitor, backend):
            vars(self._monitors[threading.current_thread()]).update(monitor=monitor, backend=backend)
            return run_loop(monitor, backend)

        def start_watchdog(argv, delay_seconds):
            self._monitors[threading.current_thread()].watchdog = int(argv[-2]), float(argv[-1]), delay_seconds
            return SimpleNamespace(close_pipe=lambda: None)

        def raise_error(reporter, error):
            raise SystemExit(f"a monitor raised {error!r}") from error  # The loop would retry after an `Exception`.

        patch.setattr(time, "time", lambda: scheduler.now)
        patch.setattr(time, "monotonic", lambda: scheduler.now - START_TIME)
        patch.setattr(time, "sleep", scheduler.sleep)
        patch.setattr(random, "getrandbits", self._random.getrandbits)
        patch.setattr(polling, "MAX_TICK_SECONDS", math.inf)
        patch.setattr(polling, "wait_readable", lambda descriptors, _: descriptors and wait_readable(descriptors, 0))
        patch.setattr(polling.Poller, "wait_for_change", poll_sources)
        patch.setattr(plugin_backend, "PROCESS_CHECK_SECONDS", math.inf)
        patch.setattr(plugin_backend, "get_redraw_time", lambda view, now: math.inf)
        patch.setattr(processes, "start_orphan", lambda argv, _: self._start_monitor(argv[-1]))
        patch.setattr(processes, "ParentDeathPipe", start_watchdog)
        patch.setattr(Monitor, "run_loop", register_loop)
        patch.setattr(Reporter, "log_exception", raise_error)
        self._add_kill_points(patch, sessions, "save_record", "before a commit", "after a commit")
        self._add_kill_points(patch, messages, "write_claim", None, "inside the claim's transaction")
        self._add_kill_points(
            patch, mod, "submit_message", "between claim and send", "between send and acknowledgement"
        )
        self._add_kill_points(patch, quota, "save_readings", "in an import", "in an import")
        self._add_kill_points(patch, sessions, "delete_records", "at an exit", "at an exit")

    def run_days(self, handle_sample):
        for _ in range(self.scenario.session_count):
            self._open_conversation()
        for day in range(1, self.scenario.day_count + 1):
            self._run_hours(24)
            handle_sample(sample := {"day": day} | self._take_sample())
            self._check_retention(sample)
            self._check_memory(sample)
        self._is_user_active = False
        while not all(claude.is_idle for claude in self.claudes):
            self._run_hours(1)
        for claude in list(self.claudes):
            self._close_conversation(claude)
        self._run_hours(1)
        assert not self.scheduler.processes, f"{len(self.scheduler.processes)} monitors outlived their Claude Code"
        assert messages.load_queue_lengths() == {}, "messages that have arrived are still stored"

    def end_processes(self):
        for claude in (each for each in self.claudes if each.process):
            claude.end_process()
        for process in [each for each in self.scheduler.processes if each.ident]:
            process.kill_process()

    def record_arrival(self, claude, command):
        self.counts["resumes received" if command["isResume"] else "messages received"] += 1
        self._overdue_times.pop(claude, None)
        arrival = f"{self.scheduler.now} {claude.conversation_id} {command['text']}"
        self.arrival_checksum = zlib.crc32(arrival.encode(), self.arrival_checksum)

    def handle_file_change(self, claude):
        for process, entry in self._monitors.items():
            if entry.monitor and entry.monitor.record.conversation_id == claude.conversation_id:
                self.scheduler.wake_process(process, claude.random.uniform(0.01, 0.5))

    def handle_turn_end(self, claude):
        """Run the hooks that the plugin runs: after an API error, and when a window first passes 90%."""
        if claude.resumable_at:
            self.scheduler.start_process(partial(self._ensure_monitor, claude))
        for kind, (percent, resets_at) in self.account.get_windows(self.scheduler.now).items():
            if percent >= 90 and self._warned_windows.get(kind) != resets_at:
                self._warned_windows[kind] = resets_at
                self.scheduler.start_process(usage_hook.send_usage_warnings)

    def _run_hours(self, hour_count):
        for _ in range(hour_count):
            self.scheduler.run_until(self.scheduler.now + HOUR_SECONDS)
            self._check_progress()
            for path in _list_files():  # Retention goes by the modification time.
                if os.stat(path).st_mtime > self.scheduler.now:
                    os.utime(path, (self.scheduler.now, self.scheduler.now))

    def _check_progress(self):
        """Fail if a resume or a message has been due, with no limit in force, at each check for `MAX_DELAY_SECONDS`."""
        now, previous_times, self._overdue_times = self.scheduler.now, self._overdue_times, {}
        for claude in self.claudes:
            if claude.is_idle or claude.is_working or self.account.find_limit(now):
                continue
            if now >= (claude.resumable_at or claude.expected_messages[0].due_at or 0):
                since = self._overdue_times[claude] = previous_times.get(claude, now)
                expected = "a resume" if claude.resumable_at else claude.expected_messages[0]
                assert now - since < MAX_DELAY_SECONDS, (
                    f"conversation {claude.conversation_id} has not received {expected}:\n{_read_log(claude)}"
                )

    def _open_conversation(self):
        claude = SimulatedClaude(self, random.Random(self._random.getrandbits(64)))
        self.claudes.append(claude)
        self.counts["sessions"] += 1
        claude.start_process()
        self._schedule_action(claude)

    def _close_conversation(self, claude):
        claude.end_process()
        self.claudes.remove(claude)

    def _schedule_action(self, claude):
        delay_seconds = claude.random.expovariate(self.scenario.daily_action_count / ACTIVE_SECONDS)
        night_count = ((self.scheduler.now - START_TIME) % DAY_SECONDS + delay_seconds) // ACTIVE_SECONDS
        delay_seconds += night_count * (DAY_SECONDS - ACTIVE_SECONDS)
        self.scheduler.call_later(delay_seconds, self._act_as_user, claude)

    def _act_as_user(self, claude):
        if not self._is_user_active:
            return
        is_waiting = (claude.resumable_at or 0) > self.scheduler.now + 60
        is_exiting = claude is not self.claudes[0] and claude.random.random() < self.scenario.exit_probability
        if is_exiting and (claude.is_idle or (is_waiting and not claude.expected_messages)):
            self.counts["stops abandoned by an exit"] += is_waiting
            self._close_conversation(claude)
            self._open_conversation()
            return
        if is_exiting and is_waiting:  # The editor reloads the panel, and the mod finds the pending marker.
            self.counts["reloads"] += 1
            claude.end_process()
            claude.start_process()
            self.scheduler.start_process(partial(self._ensure_monitor, claude))
        elif claude.is_idle and claude.random.random() < 0.25:
            claude.start_turn("a prompt that the user typed")
        elif len(claude.expected_messages) < MAX_QUEUED_COUNT:
            self.scheduler.start_process(partial(self._queue_messages, claude))
        self._schedule_action(claude)

    def _queue_messages(self, claude):
        """Do what /then does. Some texts repeat, because a claimed message is looked up by the hash of its text."""
        self._ensure_monitor(claude)
        choose, first_index = claude.random.choice, self.counts["messages queued"]
        texts = [choose([f"message {first_index + index}", "go on"]) for index in range(choose([1, 2, 3]))]
        due_at = self.scheduler.now + 2 * HOUR_SECONDS if claude.random.random() < 0.1 else None
        new_messages = messages.create_messages(texts, due_at)
        messages.add_messages(claude.conversation_id, new_messages)
        mod.set_pending_marker(claude.conversation_id, True)
        discovery.notify_monitors(claude.conversation_id)
        claude.expected_messages += new_messages
        self.counts["messages queued"] += len(texts)

    def _ensure_monitor(self, claude):
        process = claude_processes.read_process(paths.get_claude_directory(None), claude.process.pid)
        control.send_command(adoption.adopt_process(None, process).id, control.ControlCommand.OBSERVE)

    def _start_monitor(self, session_id, crash_count=0):
        def handle_exit(is_killed):
            entry = self._monitors.pop(process)
            if entry.monitor:
                _close_descriptors(entry.monitor, entry.backend)
            if is_killed and entry.watchdog:
                previous_count, started_at, delay_seconds = entry.watchdog
                new_count = supervisor.count_crashes(previous_count, started_at)
                self.scheduler.call_later(delay_seconds, self._start_monitor, session_id, new_count)

        entry_point = entry_points.replace_dead_monitor if crash_count else entry_points.take_over_session
        process = self.scheduler.start_process(partial(entry_point, session_id, crash_count), handle_exit)
        self._monitors[process] = SimpleNamespace(monitor=None, backend=None, watchdog=None)

    def _add_kill_points(self, patch, module, function_name, point_before, point_after):
        function = getattr(module, function_name)

        def call_function(*arguments):
            self._pass_kill_point(point_before)
            result = function(*arguments)
            self._pass_kill_point(point_after)
            return result

        patch.setattr(module, function_name, call_function)

    def _pass_kill_point(self, point):
        """Kill the calling monitor at random, unless the watchdog would then give up, as it is meant to."""
        process = threading.current_thread()
        entry = self._monitors.get(process)
        if not (point and entry and entry.monitor and self.claudes):
            return
        is_exempt = entry.monitor.record.conversation_id == self.claudes[0].conversation_id
        if is_exempt or supervisor.count_crashes(*entry.watchdog[:2]) >= supervisor.MAX_CRASH_COUNT:
            return
        # A monitor passes these two points far more often than the others.
        weight = 0.05 if point == "in a poll" else 0.25 if point.endswith("a commit") else 1
        if self._random.random() < self.scenario.kill_probability * weight:
            self.counts[f"kills: {point}"] += 1
            process.kill_process()

    def _take_sample(self):
        gc.collect()
        process, statuses = psutil.Process(), {path: os.stat(path) for path in _list_files()}
        home_prefix, log_prefix = f"{paths.get_home_directory()}/", f"{paths.get_log_directory()}/"
        with database.open_transaction() as connection:
            tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            row_counts = {name: connection.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in tables}
        return {
            "monitors": len(self._monitors),
            "objects in a monitor": max(map(_count_objects, self._monitors.values()), default=0),
            "heap blocks": sys.getallocatedblocks(),
            "RSS kB": process.memory_info().rss // 1000,
            "descriptors": process.num_fds(),
            "other threads": threading.active_count() - len(self.scheduler.processes),
            "database kB": sum(status.st_size for path, status in statuses.items() if path.endswith(".db")) // 1000,
            "log kB": sum(status.st_size for path, status in statuses.items() if path.startswith(log_prefix)) // 1000,
            "state files": sum(not path.startswith(home_prefix) for path in statuses),
            "home files": sum(path.startswith(home_prefix) for path in statuses),
        } | row_counts

    def _check_memory(self, sample):
        self._first_sample = self._first_sample or sample
        growth = sample["heap blocks"] - self._first_sample["heap blocks"]
        assert growth < MAX_SESSION_BLOCK_COUNT * (self.scenario.session_count + 2), f"{growth} new blocks: {sample}"
        assert sample["objects in a monitor"] < MAX_MONITOR_OBJECT_COUNT, sample

    def _check_retention(self, sample):
        """Fail if anything has outlasted its retention, except what belongs to a session that is still open."""
        open_ids = {*control.list_monitored_ids(), *(claude.conversation_id for claude in self.claudes)}
        open_ids |= {f"{claude.process.pid}" for claude in self.claudes}
        expirable = [path for path in _list_files() if Path(path).name.replace("@", ".").split(".")[0] not in open_ids]
        with database.open_transaction() as connection:
            records = connection.execute("SELECT updated_at, id FROM sessions").fetchall()
            entries = {
                "readings": connection.execute("SELECT at, conversation_id FROM readings").fetchall(),
                "archive": connection.execute("SELECT ended_at, rowid FROM archive").fetchall(),
                "records": [(at, session_id) for at, session_id in records if session_id not in open_ids],
                "files": [(os.stat(path).st_mtime, path) for path in expirable if not _is_retained(path, records)],
            }
        for kind, retention_seconds in RETENTION_SECONDS.items():
            written_at, name = min(entries[kind], default=(self.scheduler.now, None))
            age_days = (self.scheduler.now - written_at) / DAY_SECONDS
            assert age_days * DAY_SECONDS < retention_seconds + PRUNING_DELAY_SECONDS, (
                f"on day {sample['day']}, {name} in {kind} is {age_days:.1f} days old"
            )


def run_simulation(scenario, handle_sample=lambda sample: None):
    """Run `scenario` in a scratch home, and return the `Simulation`. `handle_sample` receives each day's figures."""
    simulation, process = Simulation(scenario), psutil.Process()
    with _use_scratch_home(scenario), pytest.MonkeyPatch.context() as patch:
        gc.collect()
        descriptor_count, thread_count = process.num_fds(), threading.active_count()
        simulation.patch_system(patch)
        try:
            simulation.run_days(handle_sample)
        finally:
            simulation.end_processes()
        assert (leaked_count := process.num_fds() - descriptor_count) <= 0, f"{leaked_count} descriptors have leaked"
        assert (leaked_count := threading.active_count() - thread_count) <= 0, f"{leaked_count} threads have leaked"
    counts = simulation.counts
    assert counts["messages received"] == counts["messages queued"], counts
    assert counts["resumes received"] + counts["stops abandoned by an exit"] == sum_counts(counts, "stops: "), counts
    return simulation


def sum_counts(counts, prefix):
    return sum(count for name, count in counts.items() if name.startswith(prefix))


@contextmanager
def _use_scratch_home(scenario):
    """Prefer a file system in memory, because a week has tens of thousands of commits."""
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=parent) as home, chdir(home), pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", {"HOME": home, "PATH": os.defpath, "TZ": "UTC", "TMUX_TMPDIR": home})
        clear_path_caches()
        config = {"pollIntervalSeconds": scenario.poll_seconds, "notifications": False, "keepAwake": False}
        Path(".claude-restarter.json").write_text(json.dumps(config))
        for directory in ("sessions", "projects/work"):
            Path(".claude", directory).mkdir(parents=True)
        install_plugin(None)
        try:
            yield
        finally:
            clear_path_caches()


def _close_descriptors(monitor, backend):
    """Close what a monitor is meant to have open, as its exit would, and remove no file. Any other is a leak."""
    channel = monitor.control.channel
    if channel:
        os.close(channel.listener.descriptor)
    for lock in filter(None, [channel and channel._lock, monitor._conversation_lock._lock]):
        lock._lock.release()
    backend._exit_watcher.close()


def _count_objects(entry):
    """Return how many objects a monitor and its backend reach, except code, and the record's two capped lists."""
    if entry.monitor is None:
        return 0
    record = entry.monitor.record
    assert len(record.timeline) <= MAX_MARK_COUNT and len(record.history) <= MAX_HISTORY_LENGTH
    seen_ids, pending = set(), [entry.monitor, entry.backend]
    while pending:
        value = pending.pop()
        if id(value) not in seen_ids and not (callable(value) or isinstance(value, _UNCOUNTED_TYPES)):
            seen_ids.add(id(value))
            pending += gc.get_referents(value)
    return len(seen_ids)


def _list_files():
    directories = paths.get_state_directory(), paths.get_log_directory(), paths.get_home_directory()
    return {f"{parent}/{name}" for each in directories for parent, _, names in os.walk(each) for name in names}


def _is_retained(path, records):
    """A log lasts as long as its session's record, which may have been written later."""
    return path.endswith(".log") and any(Path(path).stem == session_id for _, session_id in records)


def _read_log(claude):
    records = (each.record for each in sessions.load_sessions(sessions.ALL_SESSIONS)[0])
    session_ids = [each.id for each in records if each.conversation_id == claude.conversation_id]
    return "\n".join(line for each in session_ids for line in logs.read_session_lines(each, 10))
