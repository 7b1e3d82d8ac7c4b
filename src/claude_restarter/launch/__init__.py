"""What `claude` runs. Whatever fails here, Claude Code still starts.

Each import before that delays it, so this package imports lazily. Installed shell functions call `main` and
`from_powershell`, and running private servers call `reconnect`, so those keep their names and arguments.
"""

import gc
import os
import sys
lazy import json
lazy from typing import NoReturn

from claude_restarter import OPT_OUT_VALUE, OPT_OUT_VARIABLE
from claude_restarter.launch.fallback import BROKEN_MESSAGE, exec_unmonitored, load_site_packages
from claude_restarter.system import commands
from claude_restarter.system.commands import Command, Environment, exec_command
lazy from claude_restarter.backends.headless.child import start_first_attempt
lazy from claude_restarter.claude.arguments import Arguments, is_inside_claude
lazy from claude_restarter.errors import NO_TMUX_ON_WINDOWS
lazy from claude_restarter.launch.headless import supervise_print

if sys.platform != "win32":
    lazy from claude_restarter.launch.terminal import start_from_shell
    lazy from claude_restarter.tmux import server


def main(state_directory: str, program: str, *arguments: str) -> NoReturn:
    """Run `program` for the shell function. An alias can put a wrapper first, as in `nice claude`."""
    command = _parse_command([program, *arguments])
    if not contains_claude_command([program, *arguments]):
        exec_command(command)
    _launch_command(state_directory, command)


def from_powershell(state_directory: str) -> NoReturn:
    """Run `claude` for the PowerShell function, whose arguments come in a variable so that they keep their quotes."""
    arguments = json.loads(os.environ.pop("CLAUDE_RESTARTER_WORDS"))
    try:
        main(state_directory, "claude", *arguments)
    except Exception:
        print(BROKEN_MESSAGE, file=sys.stderr)
        exec_command(_parse_command(["claude", *arguments]))


def run_any_command(state_directory: str, argv: list[str]) -> NoReturn:
    """Run `argv` for `claude-restarter exec`, whether it names Claude Code or not."""
    command = _parse_command(argv)
    if _has_marker("disabled"):
        exec_command(command)
    _launch_command(state_directory, command)


def reconnect(socket_path: str, server_pid: str, tmux_path: str) -> None:
    """Restore a private server's socket for `session.sh`, and print the path of a tmux that can connect to it."""
    if sys.platform != "win32":
        load_site_packages()
        server.restore_socket(socket_path, int(server_pid))
        print(server.find_client_program(int(server_pid), tmux_path) if server.is_listening(socket_path) else tmux_path)


def contains_claude_command(argv: list[str]) -> bool:
    """Return whether any element of `argv` names Claude Code."""
    return any(map(_names_claude, argv))


def _parse_command(argv: list[str]) -> Command:
    """Claude Code's arguments are those after the element that names it. If none does, `-p` means that all are."""
    commands.reset_interrupt_handler()
    environment = commands.get_caller_environment()
    if (path := commands.find_executable(argv[0], environment)) is None:
        print(f"{argv[0]}: command not found", file=sys.stderr)
        sys.exit(127)
    if "_" in environment:  # The shell sets it to the program that it runs.
        environment["_"] = path
    if _names_claude(argv[0]):
        return Command(path, argv[1:], environment)
    default_index = 1 if {"-p", "--print"} & set(argv) else len(argv)
    first_index = next((index + 1 for index, each in enumerate(argv) if _names_claude(each)), default_index)
    first_index += argv[first_index : first_index + 1] == ["claude"]  # The first match was a user or a host.
    return Command(path, argv[first_index:], environment, argv[1:first_index])


def _launch_command(state_directory: str, command: Command) -> NoReturn:
    try:
        if command.arguments:  # Plain `claude` does not wait for the parser's import.
            _run_unless_interactive(command, Arguments(command.arguments))
        # With a terminal to draw on, piped input is only a first prompt.
        if not os.isatty(1) or _is_opted_out(command.environment):
            exec_command(command)
        if sys.platform == "win32":
            print(f"claude-restarter: only the plugin watches this session: {NO_TMUX_ON_WINDOWS}", file=sys.stderr)
            exec_command(command)
        else:
            start_from_shell(state_directory, command)
    except OSError as error:
        exec_unmonitored(command, f"could not set up ({error.strerror})")


def _run_unless_interactive(command: Command, arguments: Arguments) -> None:
    if arguments.has_option("--bg", "--background"):
        exec_command(_move_opt_out_to_settings(command, arguments))
    if not arguments.is_conversation() or _is_opted_out(command.environment):
        exec_command(command)
    if arguments.has_option("--print"):
        if arguments.get_value("--input-format") == "stream-json":
            exec_command(command)
        _run_print(command)


def _run_print(command: Command) -> NoReturn:
    """Start `claude -p` first. From then on no exception may escape, or the shell function would start it again."""
    child, conversation_id = start_first_attempt(command)
    try:
        load_site_packages()
        supervise = supervise_print  # This resolves the lazy import.
        gc.freeze()  # Or the caller would wait while Python traverses every object at exit.
    except Exception:
        print(BROKEN_MESSAGE, file=sys.stderr)
        commands.exit_with_code(child.copy_streams_until_exit())
    commands.exit_with_code(supervise(command, child, conversation_id))


def _move_opt_out_to_settings(command: Command, arguments: Arguments) -> Command:
    """A background job inherits the environment of Claude Code's daemon. Only its flags are its own."""
    if command.environment.pop(OPT_OUT_VARIABLE, None) != OPT_OUT_VALUE:
        return command
    settings = f'{{"env": {{"{OPT_OUT_VARIABLE}": "{OPT_OUT_VALUE}"}}}}'
    if not arguments.has_option("--settings"):
        return command.with_arguments(["--settings", settings, *command.arguments])
    print(f"claude-restarter: to exclude a --bg session, add this to its --settings: {settings}", file=sys.stderr)
    return command


def _names_claude(argument: str) -> bool:
    """Accept its name, a wrapper's or npm's package, but no option or variable that only mentions it."""
    path = argument.replace(os.sep, "/")
    name = path.rpartition("/")[2]
    return ("claude" in name and "=" not in path and " " not in name and name[0] not in "-.") or "/claude-code/" in path


def _is_opted_out(environment: Environment) -> bool:
    """Also true inside Claude Code's own tools, and in a terminal that was open at `uninstall`."""
    is_off = environment.get(OPT_OUT_VARIABLE) == OPT_OUT_VALUE
    return is_off or ("CLAUDECODE" in environment and is_inside_claude(environment)) or _has_marker("uninstalled")


def _has_marker(name: str) -> bool:
    """Check `paths.get_home_directory()` without importing pathlib."""
    return os.path.exists(os.path.expanduser(f"~/.claude-restarter/{name}"))
