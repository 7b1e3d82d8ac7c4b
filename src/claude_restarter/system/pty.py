"""Pseudo-terminals: for a program that needs a terminal where there is none, and as a proxy that can add Esc."""

import fcntl
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from claude_restarter.system.commands import Command, exec_command, exit_with_code

if sys.platform == "win32":
    raise ImportError

_DEFAULT_SIZE = (40, 120)
_CHUNK_BYTES = 1 << 16
_PROXY_SIGNALS = (signal.SIGCHLD, signal.SIGWINCH, signal.SIGUSR1)


@contextmanager
def open_pty() -> Iterator[tuple[int, int]]:
    """Yield the descriptors of the master, which has to be read, and of the slave."""
    master, slave = os.openpty()
    try:
        termios.tcsetwinsize(slave, _DEFAULT_SIZE)
        yield master, slave
    finally:
        os.close(slave)
        os.close(master)


def run_behind_proxy(command: Command) -> NoReturn:
    """Run `command` on a pseudo-terminal, copy all bytes both ways, and inject Esc on SIGUSR1.

    `OSError` is raised only before `command` has started.
    """
    master, slave = os.openpty()
    termios.tcsetattr(slave, termios.TCSANOW, termios.tcgetattr(0))
    _copy_window_size(master)
    signal.pthread_sigmask(signal.SIG_BLOCK, _PROXY_SIGNALS)
    if (leader_pid := os.fork()) == 0:
        try:
            os.close(master)
            _run_session_leader(slave, command)
        finally:
            os._exit(1)
    try:
        exit_code = _Proxy(master, leader_pid).run_until_exit()
    except OSError, termios.error:  # The user's terminal was closed.
        exit_code = -signal.SIGHUP
    exit_with_code(exit_code)


def _run_session_leader(slave: int, command: Command) -> None:
    """Do a shell's job control, without which `command` could not be suspended."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _PROXY_SIGNALS)
    os.setsid()
    fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
    for descriptor in filter(os.isatty, (0, 1, 2)):
        os.dup2(slave, descriptor)
    if (job_pid := os.fork()) == 0:
        os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        os.tcsetpgrp(slave, os.getpid())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTTOU])
        exec_command(command)
    while os.WIFSTOPPED(wait_status := os.waitpid(job_pid, os.WUNTRACED)[1]):
        os.kill(os.getpid(), signal.SIGSTOP)
        os.killpg(job_pid, signal.SIGCONT)
    exit_code = os.waitstatus_to_exitcode(wait_status)
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


class _Proxy:
    def __init__(self, master: int, leader_pid: int) -> None:
        self._master, self._leader_pid = master, leader_pid
        self._original_attributes, self._pending_input = termios.tcgetattr(0), b""
        self._signal_reader, signal_writer = os.pipe()
        for descriptor in (master, signal_writer):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(signal_writer)
        for signal_number in _PROXY_SIGNALS:
            signal.signal(signal_number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PROXY_SIGNALS)

    def run_until_exit(self) -> int:
        """Return the leader's exit code. While the leader is suspended, this process is too."""
        while True:
            tty.setraw(0, termios.TCSADRAIN)
            wait_status = self._copy_until_stopped()
            self._copy_output(chunk_count=64)
            termios.tcsetattr(0, termios.TCSADRAIN, self._original_attributes)
            if not os.WIFSTOPPED(wait_status):
                return os.waitstatus_to_exitcode(wait_status)
            os.kill(0, signal.SIGTSTP)
            _copy_window_size(self._master)
            os.kill(self._leader_pid, signal.SIGCONT)

    def _copy_until_stopped(self) -> int:
        while True:
            inputs, outputs = ([], [self._master]) if self._pending_input else ([0], [])
            readable, writable, _ = select.select([self._signal_reader, self._master, *inputs], outputs, [])
            if self._master in readable:
                self._copy_output(chunk_count=1)
            if 0 in readable:
                self._pending_input = os.read(0, _CHUNK_BYTES) or exit_with_code(-signal.SIGHUP)
            if writable:
                self._pending_input = self._pending_input[os.write(self._master, self._pending_input) :]
            if self._signal_reader in readable and (wait_status := self._handle_signals()) is not None:
                return wait_status

    def _handle_signals(self) -> int | None:
        """Return the leader's wait status if it has exited or was suspended."""
        if signal.SIGUSR1 in os.read(self._signal_reader, _CHUNK_BYTES):
            self._pending_input += b"\x1b"
        _copy_window_size(self._master)
        pid, wait_status = os.waitpid(self._leader_pid, os.WNOHANG | os.WUNTRACED)
        return wait_status if pid else None

    def _copy_output(self, chunk_count: int) -> None:
        with suppress(OSError), open(1, "wb", closefd=False) as terminal:
            for _ in range(chunk_count):
                terminal.write(os.read(self._master, _CHUNK_BYTES))


def _copy_window_size(master: int) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8)))
