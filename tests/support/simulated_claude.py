"""Claude Code with the mod, in an editor's panel, on a `Scheduler`. It checks each message when that arrives.

Its files and its pipe are real. Its process is a `cat`, which gives it a pid, start ticks and an exit.
"""

import json
import math
import os
import subprocess
import uuid
from collections import deque

from claude_restarter import paths
from claude_restarter.monitor import mod
from claude_restarter.system import processes
from claude_restarter.system.polling import PipeListener
from support.readings import build_reading
from support.records import build_answer, build_limit, build_prompt, build_record

HOUR_SECONDS, DAY_SECONDS = 3600, 86400
WINDOW_SECONDS = {"five_hour": 5 * HOUR_SECONDS, "seven_day": 7 * DAY_SECONDS}
BANNERS = {"five_hour": "You've hit your 5-hour limit", "seven_day": "You've hit your weekly limit"}
OVERLOAD_PROBABILITY = 0.03
MOD_LATENCY_SECONDS = 0.05


class Account:
    """The usage windows that all sessions share. `capacities` has the number of turns for each kind of window."""

    def __init__(self, capacities, now):
        self._capacities = capacities
        # The week is two days old, so that a run of seven days includes both the weekly limit and its reset.
        self._turn_counts = {"five_hour": 0, "seven_day": capacities["seven_day"] * 0.4}
        self._reset_times = {"five_hour": 0, "seven_day": int(now) + 5 * DAY_SECONDS}

    def get_windows(self, now):
        """Return the used percentage and the reset time of each kind of window."""
        for kind, seconds in WINDOW_SECONDS.items():
            if now >= self._reset_times[kind]:
                self._turn_counts[kind], self._reset_times[kind] = 0, int(now) // 60 * 60 + seconds
        return {
            kind: (min(100, 100 * count // self._capacities[kind]), self._reset_times[kind])
            for kind, count in self._turn_counts.items()
        }

    def find_limit(self, now):
        """Return the reset time and the kind of the exhausted window that resets last, or None."""
        windows = self.get_windows(now).items()
        return max(((resets_at, kind) for kind, (percent, resets_at) in windows if percent >= 100), default=None)

    def charge_turn(self):
        self._turn_counts = {kind: count + 1 for kind, count in self._turn_counts.items()}


class SimulatedClaude:
    """One conversation, and the process that has it open. `simulation` receives its hooks and its counts."""

    def __init__(self, simulation, random):
        self._simulation, self._scheduler, self.random = simulation, simulation.scheduler, random
        self.conversation_id = str(uuid.UUID(int=random.getrandbits(128), version=4))
        self.expected_messages = deque()  # Queued, and not received yet.
        self.is_working = False
        self.resumable_at = None  # While it is stopped: the Unix time from which a resume is expected.
        self.process = None

    @property
    def is_idle(self):
        return not (self.is_working or self.resumable_at or self.expected_messages)

    def start_process(self):
        self.process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={})
        self._started_at, self._start_ticks = self._scheduler.now, processes.get_start_ticks(self.process.pid)
        self._listener, self._readings = PipeListener(mod.build_pipe_path(self.process.pid)), []
        self._mod_process = self._scheduler.start_process(self._listen_for_commands)
        self._write_status("idle")

    def end_process(self):
        self._mod_process.kill_process()
        self._listener.close()
        self._get_session_file().unlink()
        self.process.communicate()
        self._simulation.handle_file_change(self)
        self.process = None

    def start_turn(self, text):
        self.is_working, self.resumable_at = True, None
        self._write_status("busy")
        self._append_record(build_prompt(self._scheduler.now + 0.001, text))
        is_refused = self._simulation.account.find_limit(self._scheduler.now)
        duration_seconds = 1 if is_refused else self.random.choice([2, 60, 300, 900]) + self.random.random()
        self._scheduler.call_later(duration_seconds, self._end_turn)

    def _end_turn(self):
        now, account, counts = self._scheduler.now, self._simulation.account, self._simulation.counts
        if limit := account.find_limit(now):
            self.resumable_at, kind = limit
            quota_limits = {"status": "rejected", "resetsAt": self.resumable_at, "rateLimitType": kind}
            self._append_record(build_limit(now, text=BANNERS[kind], quotaLimits=quota_limits))
            counts[f"stops: {kind}"] += 1
        elif self.random.random() < OVERLOAD_PROBABILITY:
            self.resumable_at, content = now, [{"type": "text", "text": "API Error: 529 Overloaded"}]
            fields = {"isApiErrorMessage": True, "error": "server_error", "apiErrorStatus": 529}
            self._append_record(build_record("assistant", content, now, **fields))
            counts["stops: overloaded"] += 1
        else:
            account.charge_turn()
            self._append_record(build_answer(now))
            self._write_reading()
        self.is_working = False
        self._write_status("idle")
        self._simulation.handle_turn_end(self)

    def _listen_for_commands(self):
        while True:
            self._scheduler.block_until(math.inf, [self._listener.descriptor])
            commands = map(json.loads, filter(None, os.read(self._listener.descriptor, 1 << 16).splitlines()))
            for command in (each for each in commands if each["type"] == "submit"):
                self._scheduler.sleep(MOD_LATENCY_SECONDS)
                self._submit_message(command)

    def _submit_message(self, command):
        """The real mod would decline a message during a turn. Here that is a duplicate, as nobody else starts one."""
        now, text = self._scheduler.now, command["text"]
        prefix = f"conversation {self.conversation_id} received {text!r} at {now:.0f}"
        self._write_file(mod.get_report_path(self.conversation_id), {"acceptedId": command["id"], "acceptedAt": now})
        assert not self.is_working, f"{prefix} during a turn"
        if command["isResume"]:
            assert self.resumable_at and now >= self.resumable_at, f"{prefix}, but resumable_at={self.resumable_at}"
        else:
            assert self.resumable_at is None, f"{prefix} while it was stopped"
            expected = self.expected_messages.popleft() if self.expected_messages else None
            assert expected and text == expected.text and now >= (expected.due_at or 0), f"{prefix}, not {expected}"
        self._simulation.record_arrival(self, command)
        self.start_turn(text)

    def _write_reading(self):
        now, path = self._scheduler.now, paths.get_readings_directory() / f"{self.conversation_id}.0.json"
        reading = build_reading(now, **self._simulation.account.get_windows(now))
        self._readings = [*(self._readings if path.exists() else []), reading]
        source = {"conversationId": self.conversation_id, "cwd": "/work", "environment": {}}
        self._write_file(path, source | {"readings": self._readings})

    def _write_status(self, status):
        content = {
            "sessionId": self.conversation_id,
            "cwd": "/work",
            "startedAt": self._started_at * 1000,
            "procStart": self._start_ticks,
            "status": status,
            "statusUpdatedAt": self._scheduler.now * 1000,
            "version": "2.1.361",
            "entrypoint": "claude-vscode",
        }
        self._write_file(self._get_session_file(), content)

    def _append_record(self, line):
        with (paths.get_claude_directory(None) / f"projects/work/{self.conversation_id}.jsonl").open("ab") as file:
            file.write(line)

    def _write_file(self, path, content):
        path.write_text(json.dumps(content))
        os.utime(path, (self._scheduler.now, self._scheduler.now))
        self._simulation.handle_file_change(self)

    def _get_session_file(self):
        return paths.get_claude_directory(None) / f"sessions/{self.process.pid}.json"
