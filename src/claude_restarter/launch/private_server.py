"""A tmux server for one session, run by `shell/session.sh`. This runs before Claude Code starts.

tmux limits the length of a command, shows it in `ps`, and changes the environment. So the pane is told nothing: it
writes to the FIFO `request`, and reads the arguments and the environment from the FIFO `response`. Open files need a
socket, which is used only if there are any: its import on both sides would add an eighth to the launch's time.
"""

import marshal
import os
import select
import signal
import sys
import time
lazy import socket
lazy import subprocess
lazy from contextlib import suppress
lazy from typing import NoReturn

from claude_restarter.system import commands
from claude_restarter.system.commands import Command, Environment, exec_command

if sys.platform == "win32":
    raise ImportError


_REQUEST_TIMEOUT_SECONDS = 8
_DETACHED_TIMEOUT_SECONDS = 30  # Nobody is waiting, and many tasks can start at once.
_SERVER_START_TIMEOUT_SECONDS = 2
_MAX_PARENT_PATH_BYTES = 60  # A socket's path has room for about 100.
_EDITOR_VARIABLES = ("CLAUDE_CODE_SSE_PORT", "FORCE_CODE_TERMINAL", "TERMINAL_EMULATOR", "VSCODE_GIT_ASKPASS_MAIN")
_TERMINFO_DIRECTORIES = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "/usr/lib/terminfo")
type PaneProcess = tuple[int, str, Environment]  # The pid, the tty and the environment of the pane's process.

_MAX_DESCRIPTOR_COUNT = 250  # One message can carry 253.
_ACCEPT_TIMEOUT_SECONDS = 8


def start_server(tmux_path: str, command: Command) -> PaneProcess:
    """Replace this process with a tmux client. Return only in a child of it, once the pane runs `command`."""
    directory = _choose_directory(command.environment)
    client = build_script_command("start", tmux_path, directory, command.environment)
    os.mkdir(directory, 0o700)
    sender = CommandSender(directory, command, list_inherited_descriptors())
    environment = command.environment
    if environment.get("TERM_PROGRAM") == "vscode" or any(name in environment for name in _EDITOR_VARIABLES):
        client.environment["CLAUDE_RESTARTER_SERVER"] = _start_server_as_child(tmux_path, directory, environment)
    launcher_pid = os.getpid()
    if os.fork():
        exec_command(client)
    try:
        os.setsid()  # Ctrl+C must not end this process before it has removed `directory`.
        if not sender.wait_for_request(_REQUEST_TIMEOUT_SECONDS) and os.getppid() == launcher_pid:
            os.kill(launcher_pid, signal.SIGUSR1)  # tmux hangs, so `session.sh` kills it and asks in its place.
            sender.wait_for_request(_REQUEST_TIMEOUT_SECONDS)
        if not sender.wait_for_request(0):
            discard_server(directory)
        elif process := sender.send_command():
            return process
    except BaseException:
        pass
    os._exit(0)


def start_detached_server(tmux_path: str, command: Command) -> PaneProcess:
    """Run `command` in a server that no terminal shows. Raise `OSError` if that does not start."""
    environment = commands.remove_tmux_variables(command.environment)
    if environment.get("TERM", "dumb") == "dumb":
        environment["TERM"] = "xterm-256color"
    directory = _choose_directory(environment)
    client = build_script_command("detach", tmux_path, directory, environment)
    os.mkdir(directory, 0o700)
    try:
        sender = CommandSender(directory, Command(command.path, command.arguments, environment), [])
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(client.argv, env=client.environment, timeout=_REQUEST_TIMEOUT_SECONDS)
        if sender.wait_for_request(_DETACHED_TIMEOUT_SECONDS) and (process := sender.send_command()):
            return process
    except OSError:
        discard_server(directory)
        raise
    raise OSError(0, f"could not start tmux 3.2a or later ({discard_server(directory)})")


def run_pane_command(directory: str) -> NoReturn:
    """Fetch and run the command, in the pane. It never gets $TMUX, with which its tools would control this server."""
    commands.reset_interrupt_handler()
    command = receive_command(directory, (os.getpid(), os.ttyname(1), dict(os.environ)))
    if os.environ.get("TERM_PROGRAM_VERSION", "").rstrip("abc") in ("3.2", "3.3"):
        command.environment.setdefault("FORCE_HYPERLINK", "0")  # These drop a link's address, so it has to be printed.
    exec_command(command)


def discard_server(directory: str) -> str:
    """Remove the `directory` of a tmux that did not start, and return its error message."""
    try:
        with open(f"{directory}/error", "rb") as file:
            message = file.readline(100).decode(errors="replace").strip()
    except OSError as error:
        message = error.strerror or ""
    with suppress(OSError):
        for name in os.listdir(directory):
            os.unlink(f"{directory}/{name}")
        os.rmdir(directory)
    return message or "it did not answer"


def build_script_command(
    step: str, tmux_path: str, directory: str, environment: Environment, server_pid: int | None = None
) -> Command:
    """Return the command that runs `step` of `session.sh` for the server in `directory`."""
    has_true_colour = environment.get("COLORTERM") in ("truecolor", "24bit")
    with open(commands.get_shell_file("session.sh"), encoding="utf-8") as file:
        script = file.read()
    settings = {
        "SCRIPT": script,
        "FOLDER": directory,  # Servers of earlier releases have this name too.
        "TMUX": tmux_path,
        "SERVER": str(server_pid or ""),
        "CONFIG": commands.get_shell_file("tmux.conf"),
        "PYTHON": sys.executable,
        "PACKAGES": commands.SITE_DIRECTORY,
        # tmux stops at the first feature that it does not know, so the newest is last.
        "FEATURES": f"{'RGB,' if has_true_colour else ''}clipboard,extkeys,focus,strikethrough,title,hyperlinks",
    }
    variables = commands.remove_tmux_variables(environment)
    variables |= {f"CLAUDE_RESTARTER_{name}": value for name, value in settings.items()}
    return Command("/bin/sh", ["-c", 'eval "$CLAUDE_RESTARTER_SCRIPT"', "claude", step], ensure_terminfo(variables))


def ensure_terminfo(environment: Environment) -> Environment:
    """Return `environment` such that a tmux client finds a terminfo entry, without which it refuses the terminal."""
    name, search_path = environment.get("TERM", ""), environment.get("TERMINFO_DIRS", "")
    user_directories = environment.get("TERMINFO"), f"{environment.get('HOME', '')}/.terminfo", *search_path.split(":")
    for directory in filter(None, (*user_directories, *_TERMINFO_DIRECTORIES) if name else ()):
        # macOS names the subdirectories in hexadecimal.
        if any(os.access(f"{directory}/{initial}/{name}", os.R_OK) for initial in (name[0], f"{ord(name[0]):x}")):
            # A tmux from Homebrew or conda has its own database, and may not search the system's.
            return environment | {"TERMINFO_DIRS": f"{search_path}:{directory}"}
    return environment | {"TERM": "xterm-256color"}


def _choose_directory(environment: Environment) -> str:
    """Not $XDG_RUNTIME_DIR, which is emptied at logout."""
    parent = environment.get("TMUX_TMPDIR", "")
    is_usable = (
        os.path.isabs(parent) and len(os.fsencode(parent)) < _MAX_PARENT_PATH_BYTES and os.access(parent, os.W_OK)
    )
    return f"{parent if is_usable else '/tmp'}/claude-restarter-{os.urandom(6).hex()}"


def _start_server_as_child(tmux_path: str, directory: str, environment: Environment) -> str:
    """Start the server below this process, and return its pid; empty if it did not start.

    `/ide` looks for the editor among Claude Code's ancestors. By default tmux becomes a daemon, which has none, but
    which starts sooner and on macOS keeps the system's services after a logout.
    """
    command = build_script_command("serve", tmux_path, directory, environment)
    pid = commands.fork_detached(lambda: exec_command(command))
    deadline = time.monotonic() + _SERVER_START_TIMEOUT_SECONDS
    while not os.path.exists(f"{directory}/tmux"):
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        if os.waitpid(pid, os.WNOHANG)[0]:
            return ""
        time.sleep(0.0005)
    return str(pid)


class CommandSender:
    """Offers `command` and `descriptors` in `directory`. For lack of rights or space, only the constructor fails."""

    def __init__(self, directory: str, command: Command, descriptors: list[int]) -> None:
        self._directory, self._descriptors = directory, descriptors
        self._payload = marshal.dumps((command.argv, command.environment, os.getcwd(), self._descriptors))
        for name in ("request", "response"):
            os.mkfifo(f"{directory}/{name}", 0o600)
        self._request_fd = os.open(f"{directory}/request", os.O_RDWR)  # With a writer, it never reads as closed.
        # The receiver's read then blocks until the payload, and our write fails if the receiver has died.
        with open(os.open(f"{directory}/response", os.O_RDONLY | os.O_NONBLOCK), "rb", 0):
            self._response_fd = os.open(f"{directory}/response", os.O_WRONLY)
        if self._descriptors:
            self._listener = socket.create_server(f"{directory}/descriptors", family=socket.AF_UNIX)

    def wait_for_request(self, timeout_seconds: float) -> bool:
        """Return whether a receiver has asked for the command within `timeout_seconds`."""
        return bool(select.select([self._request_fd], [], [], timeout_seconds)[0])

    def send_command(self) -> PaneProcess | None:
        """Answer the request, and return what the receiver passed to `receive_command`."""
        with open(self._request_fd, "rb") as request:
            process: PaneProcess | None = marshal.load(request)
        for name in ("request", "response"):
            os.unlink(f"{self._directory}/{name}")
        with open(self._response_fd, "wb") as response:
            response.write(self._payload)
        if self._descriptors:
            self._listener.settimeout(_ACCEPT_TIMEOUT_SECONDS)
            with self._listener.accept()[0] as connection:
                os.unlink(f"{self._directory}/descriptors")
                socket.send_fds(connection, [b"."], self._descriptors)
        return process


def receive_command(directory: str, process: PaneProcess | None) -> Command:
    """Fetch the command and restore its directory and open files. `process` describes this one, if it is a pane."""
    try:
        with open(os.open(f"{directory}/response", os.O_RDONLY | os.O_NONBLOCK), "rb") as response:
            with open(os.open(f"{directory}/request", os.O_WRONLY | os.O_NONBLOCK), "wb") as request:
                os.set_blocking(request.fileno(), True)
                marshal.dump(process, request)
            os.set_blocking(response.fileno(), True)
            (path, *arguments), environment, cwd, descriptors = marshal.loads(response.read())
        if descriptors:
            _receive_descriptors(f"{directory}/descriptors", descriptors)
    except OSError, EOFError:
        sys.exit("claude-restarter: could not start Claude Code; try again, or use `command claude`")
    if os.access(cwd, os.X_OK):
        os.chdir(cwd)
    return Command(path, arguments, environment)


def _receive_descriptors(socket_path: str, targets: list[int]) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(socket_path)
        _, sources, _, _ = socket.recv_fds(connection, 1, _MAX_DESCRIPTOR_COUNT)
    # All are moved out of the way first, because one may have arrived under the number that another needs.
    moved = [os.dup2(source, max(targets + sources) + 1 + index, False) for index, source in enumerate(sources)]
    for source in sources:
        os.close(source)
    for source, target in zip(moved, targets, strict=True):
        os.dup2(source, target)


def list_inherited_descriptors() -> list[int]:
    """Return those that a program would inherit, as from a pipe, `2>log` or `<(command)`, except the terminal."""
    descriptors = filter(_is_inheritable, map(int, os.listdir("/dev/fd")))
    return [each for each in descriptors if each != 1 and not os.isatty(each)][:_MAX_DESCRIPTOR_COUNT]


def _is_inheritable(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:  # It belonged to the directory listing.
        return False
