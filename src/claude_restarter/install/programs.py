"""Locates the external programs that are required, and builds the commands that install missing ones."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from claude_restarter import paths
from claude_restarter.errors import RestarterError
from claude_restarter.system import commands, processes

MIN_TMUX_VERSION = "3.2a"
_INSTALL_COMMANDS = {
    "apt-get": "apt-get update && apt-get install -y",
    "dnf": "dnf install -y",
    "pacman": "pacman -S --needed --noconfirm",
    "zypper": "zypper install -y",
    "apk": "apk add",
    "brew": "brew install",
    "port": "port install",
}
_HOME_BIN_GLOBS = (
    ".local/bin",
    ".claude/local",
    ".npm-global/bin",
    ".volta/bin",
    ".bun/bin",
    ".nvm/versions/node/*/bin",
    "AppData/Roaming/npm",
    "AppData/Local/Microsoft/WinGet/Links",
)
_SYSTEM_BIN_DIRECTORIES = ("/opt/homebrew/bin", "/usr/local/bin", "/home/linuxbrew/.linuxbrew/bin")


def build_install_command(*packages: str) -> str | None:
    """Return the shell command that installs `packages`, or None if no known package manager is on PATH."""
    for package_manager, command in _INSTALL_COMMANDS.items():
        if shutil.which(package_manager):
            sudo = "" if package_manager == "brew" or sys.platform == "win32" or os.geteuid() == 0 else "sudo "
            return " ".join([command.replace(package_manager, sudo + package_manager), *packages])
    return None


def find_claude() -> str:
    """Return the absolute path of Claude Code, even with the minimal PATH of cron or launchd."""
    if executable := _find_executable("claude"):
        return executable
    saved_paths = [paths.get_claude_link().readlink()] if paths.get_claude_link().is_symlink() else []
    directories = [path for pattern in _HOME_BIN_GLOBS for path in sorted(Path.home().glob(pattern), reverse=True)]
    directories += map(Path, _SYSTEM_BIN_DIRECTORIES)
    for candidate in (*saved_paths, *(directory / "claude" for directory in directories)):
        if executable := _find_executable(str(candidate)):
            return executable
    raise RestarterError("could not find Claude Code: `claude` is neither on PATH nor in a standard install directory")


def resolve_claude(stored_path: str) -> str:
    """Return `stored_path` or, if an upgrade has removed that executable, the result of `find_claude`."""
    return stored_path if os.access(stored_path, os.X_OK) else find_claude()


def save_claude_path() -> None:
    """Save the path of the `claude` on PATH as a symbolic link in the state directory, for `find_claude`."""
    if executable := _find_executable("claude"):
        paths.make_private_directory(paths.get_state_directory())
        paths.get_claude_link().unlink(missing_ok=True)
        paths.get_claude_link().symlink_to(executable)


def build_claude_environment(claude_path: str) -> dict[str, str]:
    """Return the environment with the directory of `claude_path` on PATH: an npm install needs the `node` there."""
    search_path, claude_directory = os.get_exec_path(), os.path.dirname(claude_path)
    if claude_directory not in search_path:
        search_path.append(claude_directory)
    return commands.get_caller_environment() | {"PATH": os.pathsep.join(search_path)}


def read_first_output_line(*command: str) -> str | None:
    """Run `command` and return the first line of its stdout, or None if it fails or times out."""
    with suppress(OSError, subprocess.SubprocessError):
        return processes.run_command(list(command), 20).decode(errors="replace").strip().partition("\n")[0]
    return None


def parse_tmux_version(version: str) -> tuple[int, int, str]:
    """Return `version` as (major, minor, suffix). An unnumbered development build sorts after every release."""
    match = re.search(r"(\d+)\.(\d+)([a-z]?)", version)
    return (int(match[1]), int(match[2]), match[3]) if match else (99, 0, "")


def _find_executable(program: str) -> str | None:
    executable = commands.find_executable(program, commands.get_caller_environment())
    return executable and os.path.abspath(executable)
