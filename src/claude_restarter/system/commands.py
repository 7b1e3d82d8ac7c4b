"""Start programs as a shell would.

The launcher imports this module before Claude Code starts, so its imports are limited to the cheapest.
"""

import errno
import gc
import os
import signal
import sys
lazy from collections.abc import Callable
lazy from typing import NoReturn

if sys.platform == "win32":
    import subprocess

    from claude_restarter.system import windows


type Environment = dict[str, str]

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
SITE_DIRECTORY = os.path.dirname(PACKAGE_DIRECTORY)
SUPPORTS_TMUX = sys.platform != "win32"

if sys.platform == "win32":
    TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGBREAK)
else:
    TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    _SIGNALS_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class Command:
    """A command line that runs Claude Code, with its environment.

    If `path` is a wrapper such as `nice`, `wrapper_arguments` are its own arguments. `arguments` are Claude Code's.
    """

    def __init__(
        self, path: str, arguments: list[str], environment: Environment, wrapper_arguments: list[str] | None = None
    ) -> None:
        self.path, self.arguments, self.environment = path, arguments, environment
        self.wrapper_arguments = wrapper_arguments

    @property
    def restartable_program(self) -> str | None:
        """`path`, or None for a wrapper: it may be a sandbox, and its arguments may be secret."""
        return self.path if self.wrapper_arguments is None else None

    @property
    def argv(self) -> list[str]:
        """The whole command line."""
        return [self.path, *(self.wrapper_arguments or []), *self.arguments]

    def with_arguments(self, arguments: list[str]) -> Command:
        """Return a copy that has `arguments` in place of Claude Code's."""
        return Command(self.path, arguments, self.environment, self.wrapper_arguments)


class ChildProcess:
    """A child that runs `command`. `descriptors` maps each descriptor to redirect to the one of ours that it gets."""

    def __init__(self, command: Command, descriptors: dict[int, int]) -> None:
        if sys.platform == "win32":
            stdin, stdout, stderr = map(descriptors.get, (0, 1, 2))
            self._process = _start_on_windows(command, stdin, stdout, stderr)
            self.pid = self._process.pid
        else:
            self.pid = _spawn_process(command.argv, command.environment, descriptors)

    def wait(self) -> int:
        """Block until the child exits. Return its exit code, or the negative number of the signal that ended it."""
        if sys.platform == "win32":
            return windows.normalize_exit_code(self._process.wait())
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def forward_signal(self, signal_number: int) -> None:
        """Send the child a signal that this process received. A Windows console has sent it to both."""
        if sys.platform != "win32":
            os.kill(self.pid, signal_number)


def exec_command(command: Command) -> NoReturn:
    """Replace this process with `command`. Windows cannot, so there this process waits and ignores Ctrl+C."""
    if sys.platform == "win32":
        for signal_number in TERMINATION_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
        try:
            exit_code = _start_on_windows(command, None, None, None).wait()
        except OSError as error:
            sys.exit(f"{command.path}: {error.strerror}")
        sys.exit(exit_code - (exit_code >> 31 << 32))  # `sys.exit` takes a signed value.
    else:
        for signal_number in _SIGNALS_IGNORED_BY_PYTHON:
            signal.signal(signal_number, signal.SIG_DFL)
        unblock_termination_signals()
        try:
            os.execve(command.path, command.argv, command.environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # A shell runs a script that has no #! line.
                exec_command(Command("/bin/sh", command.argv, command.environment))
            print(f"{command.path}: {error.strerror}", file=sys.stderr)
            sys.exit(126)


def build_subprocess_args(argv: list[str]) -> list[str] | str:
    """Return the `args` with which `subprocess` passes `argv` on unchanged. Raise `OSError` if there are none."""
    if sys.platform == "win32":
        return windows.build_subprocess_args(argv)
    return argv


def find_executable(program: str, environment: Environment) -> str | None:
    """Return the absolute path of `program` on the PATH of `environment`, as the user's shell would find it.

    Unlike `shutil.which`, this expands `~` in PATH as bash does, and adds nothing to the launch's time.
    """
    if sys.platform == "win32":
        return windows.find_executable(program, environment.get("PATH", ""))
    directories = [""] if "/" in program else environment.get("PATH", os.defpath).split(":")
    for directory in directories:
        path = os.path.join(os.path.expanduser(directory) if directory.startswith("~/") else directory, program)
        if os.access(path, os.X_OK) and not os.path.isdir(path):
            return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    return None


def get_caller_environment() -> Environment:
    """Return the environment without the LC_CTYPE that Python sets in the C locale, which the shell function saves."""
    environment = dict(os.environ)
    saved_locale = environment.pop("CLAUDE_RESTARTER_LC_CTYPE", None)
    if saved_locale == "":
        environment.pop("LC_CTYPE", None)
    elif saved_locale and "LC_CTYPE" in environment:
        environment["LC_CTYPE"] = saved_locale
    return environment


def remove_tmux_variables(environment: Environment) -> Environment:
    """Return `environment` without the variables that name a tmux server and a pane."""
    return {name: value for name, value in environment.items() if name not in ("TMUX", "TMUX_PANE")}


def get_shell_file(name: str) -> str:
    """Return the path of `shell/NAME`, which is inside the installed package, or beside `src` in a checkout."""
    installed_path = f"{PACKAGE_DIRECTORY}/shell/{name}"
    return installed_path if os.path.exists(installed_path) else f"{PACKAGE_DIRECTORY}/../../shell/{name}"


def is_foreground_job() -> bool:
    """Return whether this process is in the foreground of the terminal on its standard output."""
    try:
        return sys.platform != "win32" and os.tcgetpgrp(1) == os.getpgrp()
    except OSError:
        return False


def exit_with_code(exit_code: int) -> NoReturn:
    """Exit with `exit_code` or, if it is negative, by the signal of that number."""
    if exit_code < 0 and sys.platform != "win32":
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    sys.exit(exit_code if exit_code >= 0 else 128 - exit_code)


def reset_interrupt_handler() -> None:
    """Let Ctrl+C end this process without a traceback, unless the caller has ignored it."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def block_termination_signals() -> None:
    """Keep `TERMINATION_SIGNALS` pending, where the system can."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, TERMINATION_SIGNALS)


def unblock_termination_signals() -> None:
    """Undo `block_termination_signals`."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, TERMINATION_SIGNALS)


if sys.platform == "win32":

    def _start_on_windows(
        command: Command, stdin: int | None, stdout: int | None, stderr: int | None
    ) -> subprocess.Popen[bytes]:
        args, environment = build_subprocess_args(command.argv), windows.restore_name_case(command.environment)
        return subprocess.Popen(args, env=environment, stdin=stdin, stdout=stdout, stderr=stderr)

else:

    def _spawn_process(argv: list[str], environment: Environment, descriptors: dict[int, int]) -> int:
        actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in descriptors.items()]
        try:
            return os.posix_spawn(
                argv[0], argv, environment, file_actions=actions, setsigmask=(), setsigdef=_SIGNALS_IGNORED_BY_PYTHON
            )
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return _spawn_process(["/bin/sh", *argv], environment, descriptors)

    def detach_process() -> None:
        """Give up the controlling terminal and every open file."""
        os.setsid()
        null_descriptor = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(null_descriptor, descriptor)
        os.closerange(3, 1024)

    def fork_detached(function: Callable[[], object]) -> int:
        """Call `function` in a child that has no terminal and no open file, and that then exits. Return its pid.

        The caller must have no other thread.
        """
        if pid := os.fork():
            return pid
        try:
            gc.freeze()  # A collection would copy each page that it shares with its parent.
            detach_process()
            function()
        finally:
            os._exit(0)
