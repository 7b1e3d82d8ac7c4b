"""Command lines on Windows, where cmd.exe runs batch files with its own rules for quotes, `&`, `%` and newlines."""

import errno
import os
import re
import signal
import sys
from pathlib import Path

if sys.platform == "win32":
    from nt import environ as _original_environment
else:
    _original_environment: dict[str, str] = {}

_EXECUTABLE_EXTENSIONS = (".com", ".exe", ".bat", ".cmd")
_CMD_PATH = r"${SystemRoot}\System32\cmd.exe"
_STATUS_CONTROL_C_EXIT = 0xC000013A
_REMOVE_JS_EXTENSION = r"set pathext=%pathext:;\.js;=;%"
# The lines with which the shims of npm and pnpm find their directory, Node.js and its modules.
_SHIM_PREAMBLE = re.compile(
    r"|echo off|rem .*|:.*|goto start|setlocal|endlocal|exit /b( %errorlevel%)?|call :find_dp0|set dp0=%~dp0"
    r'|if exist "(%dp0%|%~dp0)\\node\.exe" \(|\)( else \()?|set "_prog=(%dp0%\\)?node(\.exe)?"'
    rf'|{_REMOVE_JS_EXTENSION}|if not defined node_path \(|set "node_path=[^"]*"',
    re.IGNORECASE,
)
_SHIM_CALL = re.compile(
    rf"(?:endlocal & goto #_undefined_# 2>nul \|\| title %comspec% & (?:{_REMOVE_JS_EXTENSION} & )?)?(.+) %\*",
    re.IGNORECASE,
)
_NODE_PROGRAM = re.compile(r'\A"(%_prog%|%~dp0\\node\.exe)"', re.IGNORECASE)
_SCRIPT_DIRECTORY = re.compile(r"(%dp0%|%~dp0)\\?", re.IGNORECASE)
_ARGUMENT = re.compile(r'\s*(?:"([^"%]*)"|([^\s"%&|<>^]+))(?!\S)')
_ESCAPED_PERCENT = "%%cd:~,%"  # A % and an empty slice of %cd%, so that what follows is not read as a variable.


def build_subprocess_args(argv: list[str]) -> list[str] | str:
    """Return the `args` with which `subprocess` passes `argv` on unchanged. Raise `OSError` if there are none."""
    if (program := find_executable(argv[0], os.environ.get("PATH", ""))) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), argv[0])
    argv = _resolve_shim([program, *argv[1:]])
    if not _is_batch_file(argv[0]):
        return argv
    if (command_line := quote_for_cmd(argv)) is None:
        raise OSError(errno.EINVAL, "a batch file cannot be given a line break; pipe the text in instead")
    return f'"{os.path.expandvars(_CMD_PATH)}" /d /e:on /v:off /s /c "{command_line}"'


def find_executable(program: str, search_path: str) -> str | None:
    """Return the absolute path of `program`. Unlike Windows, find batch files and skip the working directory."""
    path_directories = [directory.strip('"') for directory in search_path.split(";") if directory]
    extensions = ("",) if program.lower().endswith(_EXECUTABLE_EXTENSIONS) else _EXECUTABLE_EXTENSIONS
    directories = [""] if os.path.dirname(program) else path_directories
    paths = (os.path.join(directory, program + extension) for directory in directories for extension in extensions)
    return next(map(os.path.abspath, filter(os.path.isfile, paths)), None)


def restore_name_case(environment: dict[str, str]) -> dict[str, str]:
    """Undo the upper-casing of names in `os.environ`, which Claude's Bash tool would see."""
    original_names = {name.upper(): name for name in _original_environment}
    return {original_names.get(name, name): value for name, value in environment.items()}


def normalize_exit_code(exit_code: int) -> int:
    """Return `exit_code` as POSIX would report it: -SIGINT for Ctrl+C, and 1 for any other NTSTATUS."""
    return -signal.SIGINT if exit_code == _STATUS_CONTROL_C_EXIT else exit_code if exit_code < 1 << 31 else 1


def parse_shim(script: str, directory: str) -> list[str] | None:
    """Return the command to which `script` in `directory` forwards, or None if it does more and may restrict Claude."""
    lines = [line.strip().removeprefix("@") for line in script.splitlines()]
    calls = {_parse_call(line) for line in lines if not _SHIM_PREAMBLE.fullmatch(line)}
    call = calls.pop() if len(calls) == 1 else None
    if not call or _ARGUMENT.sub("", call):
        return None
    return [(quoted or bare).replace("\0", f"{directory}\\") for quoted, bare in _ARGUMENT.findall(call)]


def quote_for_cmd(argv: list[str]) -> str | None:
    """Return `argv` as a line for cmd.exe, or None if it has a line break, after which cmd.exe drops the rest."""
    if re.search(r"[\r\n]", "".join(argv)):
        return None
    # A doubled quote leaves cmd.exe inside the quotes, where operators are only text.
    escaped = (re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", argument).replace("%", _ESCAPED_PERCENT) for argument in argv)
    return " ".join(f'"{argument}"' for argument in escaped)


def _is_batch_file(path: str) -> bool:
    return path.lower().endswith((".cmd", ".bat"))


def _resolve_shim(argv: list[str], visited_paths: tuple[str, ...] = ()) -> list[str]:
    """Bypass a shim such as npm's claude.cmd, because cmd.exe cannot pass every argument."""
    if not _is_batch_file(argv[0]) or argv[0] in visited_paths:
        return argv
    directory = os.path.dirname(argv[0])
    if not (target := parse_shim(Path(argv[0]).read_text("oem", "replace"), directory)):
        return argv
    bundled_node = find_executable(os.path.join(directory, "node.exe"), "") if target[0] == "node" else None
    program = bundled_node or find_executable(target[0], os.environ.get("PATH", ""))
    return _resolve_shim([program, *target[1:], *argv[1:]], (*visited_paths, argv[0])) if program else argv


def _parse_call(line: str) -> str | None:
    """Return the command in `line`, with NUL in place of the script's directory."""
    call = _SHIM_CALL.fullmatch(line)
    return _SCRIPT_DIRECTORY.sub("\0", _NODE_PROGRAM.sub("node", call[1].strip())) if call else None
