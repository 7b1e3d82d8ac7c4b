"""A simulated clock, and threads that stand for processes. Only one thread runs at a time, so a run is repeatable."""

import heapq
import itertools
import math
import select
import threading


class ProcessKilled(BaseException):
    """Unwinds a `SimulatedProcess`. It is no `Exception`, so that the code under test does not handle it."""


class SimulatedProcess(threading.Thread):
    """Runs `function` until it blocks in `Scheduler.block_until`. Calls `handle_exit(is_killed)` when it has ended."""

    def __init__(self, scheduler, function, handle_exit):
        super().__init__(daemon=True)
        self._scheduler, self._function, self._handle_exit = scheduler, function, handle_exit
        self._run_permit, self._yield_permit = threading.Lock(), threading.Lock()
        self._run_permit.acquire()
        self._yield_permit.acquire()
        self._has_ended, self._error = False, None
        self.is_killed = False
        self.run_count = 0  # Identifies the current wait, so that the timer of an earlier one is ignored.
        self.descriptors = ()  # Those for which it waits.

    def run(self):
        try:
            self._function()
        except BaseException as error:
            self._error = None if isinstance(error, ProcessKilled) else error
        self._has_ended = True
        self._yield_permit.release()

    def run_until_blocked(self):
        """Call this from the scheduler's thread. An exception in the process is raised here."""
        self.run_count += 1
        self._run_permit.release() if self.ident else self.start()
        self._yield_permit.acquire()
        if self._has_ended:
            self.join()
            self._scheduler.processes.remove(self)
            self._handle_exit(self.is_killed)
            if self._error:
                raise self._error

    def yield_control(self):
        self._yield_permit.release()
        self._run_permit.acquire()
        if self.is_killed:
            raise ProcessKilled

    def kill_process(self):
        """End the process: the calling one at once, or one that is blocked."""
        self.is_killed = True
        if self is threading.current_thread():
            raise ProcessKilled
        if not self._has_ended:
            self.run_until_blocked()


class Scheduler:
    """Runs timers in order, and the processes whose descriptors are readable. `now` is the simulated Unix time."""

    def __init__(self, now):
        self.now, self.processes = now, []
        self._timers, self._sequence = [], itertools.count()

    def call_later(self, delay_seconds, function, *arguments):
        heapq.heappush(self._timers, (self.now + max(0, delay_seconds), next(self._sequence), function, arguments))

    def start_process(self, function, handle_exit=lambda is_killed: None):
        process = SimulatedProcess(self, function, handle_exit)
        self.processes.append(process)
        self.wake_process(process, 0)
        return process

    def wake_process(self, process, delay_seconds):
        """End the current wait of `process` after `delay_seconds`, unless it has ended by then."""
        run_count = process.run_count
        self.call_later(delay_seconds, lambda: process.run_count == run_count and process.run_until_blocked())

    def block_until(self, deadline, descriptors=()):
        """Block the calling process until the Unix time `deadline`, a readable descriptor or `wake_process`."""
        process = threading.current_thread()
        process.descriptors = descriptors
        if deadline < math.inf:
            self.wake_process(process, deadline - self.now)
        process.yield_control()
        process.descriptors = ()

    def sleep(self, seconds):
        deadline = self.now + seconds
        while self.now < deadline:
            self.block_until(deadline)

    def run_until(self, deadline):
        while True:
            owners = {descriptor: process for process in self.processes for descriptor in process.descriptors}
            if readable := select.select(owners, [], [], 0)[0]:
                owners[readable[0]].run_until_blocked()
            elif self._timers and self._timers[0][0] <= deadline:
                self.now, _, function, arguments = heapq.heappop(self._timers)
                function(*arguments)
            else:
                self.now = deadline
                return
