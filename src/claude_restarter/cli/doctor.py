"""`doctor`: check the installation."""

import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import click
from msgspec import Struct

from claude_restarter import launch, paths
from claude_restarter.claude.runtime import MIN_MOD_VERSION, is_version_at_least
from claude_restarter.cli.selection import list_unmonitored_views
from claude_restarter.errors import EXIT_FAILURE, NO_TMUX_ON_WINDOWS, RestarterError
from claude_restarter.formatting import escape_unprintable
from claude_restarter.install import ide, plugin, programs, rc_file, shells
from claude_restarter.monitor import discovery
from claude_restarter.monitor.texts import format_reason
from claude_restarter.policy.reasons import Reason
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.sessions import ALL_SESSIONS
from claude_restarter.system import files
from claude_restarter.system.commands import SUPPORTS_TMUX

if sys.platform != "win32":
    from claude_restarter.install import shell_probe

# For the user's tmux: an option, the values that suit Claude Code, the line that sets one, and the effect without it.
TMUX_OPTIONS = [
    ("extended-keys", ("on", "always"), "set -s extended-keys on", "Shift+Enter sends the message"),
    ("focus-events", ("on",), "set -s focus-events on", "Claude Code cannot tell when you look away"),
    ("allow-passthrough", ("on", "all"), "set -g allow-passthrough on", "its notifications are dropped"),
    ("set-clipboard", ("on",), "set -s set-clipboard on", "it cannot copy over SSH"),
    ("mouse", ("on",), "set -g mouse on", "the wheel does not scroll"),
    ("escape-time", tuple(map(str, range(51))), "set -s escape-time 10", "Esc lags"),
]
_INSTALL_COMMAND = "claude-restarter install"
_EXEC_FIX = "start Claude Code in it through `claude-restarter exec -- COMMAND`"
_OUR_FUNCTION = re.compile(r"so this session is not watched|claude_restarter_launch")
_OUR_EXEC = re.compile(r"claude-restarter[\"']? +exec\b")
_PROGRAM_FLAG = "--claude-restarter-program"
_COMMAND_PREFIX = re.compile(r"\w+=.*|noglob|nocorrect|time|then|else|do|[{!]", re.DOTALL)
_COMMAND_SUBSTITUTION = re.compile(r"\$\([^)]*\)")


class Finding(Struct, frozen=True):
    """The result of a check. With a `fix` it is a failure, or a note if it is not `is_fatal`."""

    text: str
    fix: str | None = None
    is_fatal: bool = True


@click.command("doctor")
def run_doctor() -> None:
    """Check the installation, and print a fix for each problem."""
    checks = _check_python, _check_tmux, _check_claude, _check_shell, _check_plugin, _check_config, _check_store
    has_failed = False
    for check in (*checks, _check_markers):
        try:
            findings = list(check())
        except RestarterError as error:
            findings = [Finding(str(error), f"fix that, then run {_INSTALL_COMMAND}")]
        for finding in findings:
            label, colour = (
                ("ok", "green") if not finding.fix else ("FAIL", "red") if finding.is_fatal else ("note", "yellow")
            )
            click.echo(f"{click.style(label.ljust(4), colour)}  {escape_unprintable(finding.text)}")
            if finding.fix:
                click.echo(f"      fix: {finding.fix}")
            has_failed |= label == "FAIL"
    if has_failed:
        sys.exit(EXIT_FAILURE)


def _check_python() -> Iterator[Finding]:
    try:
        import_module("claude_restarter.launch.monitor")
        import_module(f"claude_restarter.backends.{'pane' if SUPPORTS_TMUX else 'plugin'}")
        yield Finding(f"Python {platform.python_version()} at {sys.executable}")
    except ImportError as error:
        yield Finding(f"the monitor does not load: {error}", "install the package again")


def _check_tmux() -> Iterator[Finding]:
    if not SUPPORTS_TMUX:
        yield Finding(f"sessions rely on the plugin: {NO_TMUX_ON_WINDOWS}")
        return
    if (version := programs.read_first_output_line("tmux", "-V")) is None:
        fix = programs.build_install_command("tmux") or "install tmux with your package manager"
        yield Finding("tmux is missing, or does not start", fix)
    elif programs.parse_tmux_version(version) < programs.parse_tmux_version(programs.MIN_TMUX_VERSION):
        yield Finding(f"{version} is too old", f"install tmux {programs.MIN_TMUX_VERSION} or later")
    else:
        yield Finding(version)
    if version and os.environ.get("TMUX"):
        for option, expected_values, setting, effect in TMUX_OPTIONS:
            value = programs.read_first_output_line("tmux", "show-options", "-gv", option)
            if value and value not in expected_values:
                yield Finding(f"your tmux has {option} {value}, so {effect}", f"add to ~/.tmux.conf: {setting}", False)
        if programs.read_first_output_line("tmux", "show-options", "-gv", "prefix") == "C-b":
            yield Finding("your tmux prefix is Ctrl+B, which Claude Code also uses", "press it twice", False)


def _check_claude() -> Iterator[Finding]:
    try:
        path = programs.find_claude()
    except RestarterError as error:
        yield Finding(str(error), "install it: https://code.claude.com/docs")
        return
    if (version := programs.read_first_output_line(path, "--version")) is None:
        yield Finding(f"Claude Code at {path} does not start", "install it again: https://code.claude.com/docs")
        return
    yield Finding(f"Claude Code {version.removesuffix(' (Claude Code)')} at {path}")
    if not is_version_at_least(version, MIN_MOD_VERSION):
        yield Finding("sessions outside tmux need Claude Code 2.1.287 or later", "claude update", False)


def _check_shell() -> Iterator[Finding]:
    shell = shells.detect_shell()
    rc_paths = shells.list_rc_files(shell)
    findings = [_check_rc_file(path, shell) for path in rc_paths]
    if shell == "powershell":
        yield from findings
        return
    problem = _find_function_problem(shell, paths.abbreviate_path(rc_paths[0]))
    # The output of `install --print` can be loaded from anywhere.
    is_loaded_elsewhere = problem is None and not any(map(rc_file.has_block, rc_paths))
    yield from [] if is_loaded_elsewhere else findings
    if problem is None:
        yield Finding(f"`claude` is watched in a new {shell}")
    elif not any(finding.fix for finding in findings):
        yield problem
    login_path = shells.find_standalone_login_file() if shell == "bash" else None
    if login_path and login_path.exists() and login_path not in rc_paths:
        text = "does not read ~/.bashrc, so SSH logins and tmux panes may lack the function"
        yield Finding(f"{paths.abbreviate_path(login_path)} {text}", "add to it: . ~/.bashrc", False)


def _check_rc_file(path: Path, shell: str) -> Finding:
    parts, name = rc_file.split_at_block(files.read_file(path) or b"", path), paths.abbreviate_path(path)
    if parts.block is None:
        return Finding(f"{name} has no claude function", _INSTALL_COMMAND, not ide.has_slash_command())
    function_path = paths.get_function_file(shell)
    if (
        code := files.read_file(function_path) if shells.render_rc_block(shell) in parts.block else parts.block
    ) is None:
        return Finding(f"{paths.abbreviate_path(function_path)} is missing", _INSTALL_COMMAND)
    if not shells.is_current_installation(shell, code):
        return Finding(f"the block in {name} is from another installation or release", _INSTALL_COMMAND)
    if shell == "powershell" and (conflict := rc_file.find_conflicting_definition(parts, is_fish=False)):
        fix = f"make it an alias for claude or its path, above `{rc_file.BEGIN_MARKER.decode()}`"
        return Finding(f"{name} {conflict}", fix)
    return Finding(f"the claude function is in {name}")


def _find_function_problem(shell: str, rc_name: str) -> Finding | None:
    """Return what keeps `claude` from reaching our function in a new interactive `shell`, or None."""
    definitions = None
    if sys.platform != "win32":
        definitions = shell_probe.query_definitions(shell, shutil.which(os.environ.get("SHELL") or shell) or shell)
    reorder_fix = f"move our block in {rc_name} above that line"
    if definitions is None:
        return Finding(
            f"a new {shell} never reaches a prompt with the claude function: a startup file exits, waits or runs exec",
            f"if it execs another shell, run `claude-restarter install --shell NAME`; or {reorder_fix}",
        )
    if _OUR_EXEC.search(definitions.alias or definitions.function):
        return None
    if not definitions.function:
        text = f"a new {shell} has no claude function: {rc_name} may return before our block, or not be read"
        return Finding(text, reorder_fix)
    if not _OUR_FUNCTION.search(definitions.function):
        return Finding(
            f"a new {shell} has a claude function or alias of your own, which is used in place of ours",
            f"make it an alias for `claude` with your flags, above our block in {rc_name}; or {_EXEC_FIX}",
        )
    if definitions.alias and not _calls_function(definitions.alias):
        return Finding(
            f"a new {shell} has a claude {'abbreviation' if shell == 'fish' else 'alias'} that bypasses our function",
            f"have it call plain `claude`, above our block in {rc_name}; if it runs a wrapper, {_EXEC_FIX}",
        )
    return None


def _calls_function(alias_definition: str) -> bool:
    """Return whether a command of the alias is our function, with a command line that it will watch."""
    with suppress(ValueError, IndexError):
        code = _COMMAND_SUBSTITUTION.sub("_", shlex.split(alias_definition)[-1].partition("=")[2])
        lexer = shlex.shlex(code, posix=True, punctuation_chars=";&|")
        lexer.whitespace_split = True
        tokens = list(lexer)
        for index, token in enumerate(tokens):
            previous_tokens = [each for each in tokens[:index] if not _COMMAND_PREFIX.fullmatch(each)]
            if token == "claude" and (not previous_tokens or previous_tokens[-1][:1] in ";&|"):
                arguments = tokens[index + 1 :]
                return arguments[:1] != [_PROGRAM_FLAG] or launch.contains_claude_command(arguments[1:])
    return False


def _check_plugin() -> Iterator[Finding]:
    config_dir = paths.get_config_dir_variable()
    if not plugin.is_installed(config_dir):
        yield Finding("no plugin: panels, --bg and scripts are not resumed", _INSTALL_COMMAND, False)
    elif problem := plugin.find_problem(config_dir):
        yield Finding(f"the plugin does not run: {problem}", f"undo that, or run {_INSTALL_COMMAND}")
    else:
        yield Finding(f"the plugin is in {paths.abbreviate_path(paths.get_plugin_directory(config_dir))}")
    views = discovery.list_sessions().sessions
    for view in (*views, *list_unmonitored_views(views)):
        if view.status.reason in (Reason.MOD_NOT_LOADED, Reason.PLUGIN_DISABLED, Reason.CLAUDE_TOO_OLD):
            directory = paths.abbreviate_path(view.cwd or "")
            yield Finding(f"the plugin will not resume session {view.id} in {directory}", format_reason(view), False)


def _check_config() -> Iterator[Finding]:
    config_file = ConfigFile()
    yield from (Finding(problem, "correct it in that file") for problem in config_file.problems)
    if not config_file.problems:
        name = paths.abbreviate_path(config_file.path)
        yield Finding(f"config {name}" if config_file.path.exists() else f"default settings; no config at {name}")


def _check_store() -> Iterator[Finding]:
    for directory in (paths.get_sessions_directory(), paths.get_log_directory()):
        ancestor = next(path for path in (directory, *directory.parents) if os.path.exists(path))
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK) and shutil.disk_usage(ancestor).free):
            yield Finding(f"could not write to {directory}", "free disk space there, or make it writable")
    result = discovery.list_sessions(ALL_SESSIONS)
    yield from (
        Finding(problem, "remove that file, if you do not need what it holds", False) for problem in result.problems
    )
    if not result.problems:
        yield Finding(f"state in {paths.abbreviate_path(paths.get_state_directory())}")
    for view in result.sessions:
        if view.status.reason is Reason.MONITOR_DEAD and not view.is_headless:
            yield Finding(f"session {view.id} has lost its monitor", "claude-restarter enable")
        elif view.has_outdated_monitor and view.pane:
            yield Finding(f"session {view.id} has a monitor of an earlier release", _INSTALL_COMMAND, False)


def _check_markers() -> Iterator[Finding]:
    if paths.is_uninstalled():
        yield Finding("uninstalled: nothing is watched or resumed", _INSTALL_COMMAND)
    elif paths.is_disabled():
        yield Finding("disabled: nothing is watched or resumed", "claude-restarter enable", False)
    else:
        yield Finding("enabled")
