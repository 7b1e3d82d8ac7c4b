"""Installs the plugin whose hook reports each API error, and whose mod submits messages where there is no pane.

A `config_directory` parameter is the value of CLAUDE_CONFIG_DIR, or None for Claude Code's default directory.
"""

import json
import math
import shutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from claude_restarter import paths
from claude_restarter.claude.runtime import INTERACTIVE_ENTRYPOINTS, PLUGIN_NAME, PRINT_ENTRYPOINT
from claude_restarter.config import RESERVE_KEYS, Config
from claude_restarter.errors import RestarterError
from claude_restarter.install import programs
from claude_restarter.system import files, processes

_MANIFEST = {"name": PLUGIN_NAME, "description": "Written by claude-restarter, to resume after a usage limit."}
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PYTHON_COMMAND = [sys.executable, "-EP", "-Xutf8"]
_HOOK_CODE = "try: from claude_restarter.launch.hook import main\nexcept Exception: raise SystemExit\nmain()"


class _ListedPlugin(msgspec.Struct, frozen=True):
    """An entry of `claude plugin list --json`."""

    id: str
    enabled: bool = True


def install_plugin(config_directory: str | None) -> bool:
    """Write the plugin's files to `config_directory`, and return whether any of them changed."""
    _check_no_user_files(config_directory)
    with suppress(OSError):
        for directory in (paths.get_home_directory(), paths.get_mod_directory(), paths.get_readings_directory()):
            paths.make_private_directory(directory)
    changes = [
        files.edit_file(path, partial(lambda content, _: content, content))
        for path, content in _render_files(config_directory).items()
    ]
    return any(changes)


def remove_plugin(config_directory: str | None) -> bool:
    """Delete the plugin from `config_directory`, and return whether it existed."""
    if not _has_own_manifest(config_directory):
        return False
    shutil.rmtree(paths.get_plugin_directory(config_directory))
    for directory in (paths.get_mod_directory(), paths.get_readings_directory()):
        with suppress(OSError):  # Running sessions may still use it.
            directory.rmdir()
    return True


def is_installed(config_directory: str | None) -> bool:
    """Return whether the plugin's manifest and hooks file both exist in `config_directory`."""
    return _has_own_manifest(config_directory) and paths.has_plugin(config_directory)


def has_mod(config_directory: str | None) -> bool:
    """Return whether the plugin in `config_directory` has a mod, which that of release 2.1 lacks."""
    return get_installation_time(config_directory) < math.inf


def get_installation_time(config_directory: str | None) -> float:
    """Return the Unix time after which new sessions load this release's mod; infinity if none does."""
    path = paths.get_plugin_hooks_file(config_directory).with_name("installation.ts")
    return files.get_modification_time(path) or math.inf


def find_problem(config_directory: str | None) -> str | None:
    """Return why a Claude Code that starts in the working directory will not load this installation's mod, or None."""
    if any(files.read_file(path) != content for path, content in _render_files(config_directory).items()):
        return "it is from another installation or release"
    project_files = [Path(".claude", name) for name in ("settings.local.json", "settings.json")]
    for path in (*project_files, paths.get_claude_directory(config_directory) / "settings.json"):
        if (is_disabled := files.read_json_object(path).get("disableAllHooks")) is True:
            return f"disableAllHooks is set in {paths.abbreviate_path(path)}"
        if is_disabled is False:
            break
    with suppress(RestarterError, msgspec.DecodeError):
        output = processes.read_command_output([programs.find_claude(), "plugin", "list", "--json"])
        if _ListedPlugin(f"{PLUGIN_NAME}@skills-dir", False) in msgspec.json.decode(output, type=list[_ListedPlugin]):
            return "it is disabled here in Claude Code's /plugin"
    return None


def _render_files(config_directory: str | None) -> dict[Path, bytes]:
    """Return the content of each file. `hooks.json` comes last, because it makes Claude Code load the others."""
    hooks_file = paths.get_plugin_hooks_file(config_directory)
    hook = {
        "type": "command",
        "command": sys.executable,
        "args": [*_PYTHON_COMMAND[1:], "-c", _HOOK_CODE],
        "async": True,
    }
    return {
        _get_manifest_file(config_directory): _encode_json(_MANIFEST),
        **{
            hooks_file.with_name(name): (_PACKAGE_DIRECTORY / "plugin" / name).read_bytes()
            for name in ("usage.ts", "register.ts", "listen.sh")
        },
        hooks_file.with_name("installation.ts"): b"export const installation = " + _render_installation(hooks_file),
        hooks_file: _encode_json({"modules": ["./register.ts"], "hooks": {"StopFailure": [{"hooks": [hook]}]}}),
    }


def _render_installation(hooks_file: Path) -> bytes:
    if sys.platform == "win32":
        listener = [*_PYTHON_COMMAND, "-m", "claude_restarter.launch.hook", "listen"]
    else:
        arguments = hooks_file.with_name("listen.sh"), paths.get_mod_directory(), paths.get_readings_directory()
        listener = ["/bin/sh", *map(str, arguments)]
    return _encode_json(
        {
            "python": _PYTHON_COMMAND,
            "listener": listener,
            "packageDirectory": str(_PACKAGE_DIRECTORY),
            "modDirectory": str(paths.get_mod_directory()),
            "readingsDirectory": str(paths.get_readings_directory()),
            "configPaths": list(map(str, paths.list_config_paths())),
            "reserveKeys": RESERVE_KEYS,
            "defaultWarningPercent": Config().usage_warning_percent,
            "printEntrypoint": PRINT_ENTRYPOINT,
            "uninstalledMarker": str(paths.get_uninstalled_marker()),
            "entrypoints": INTERACTIVE_ENTRYPOINTS,
            "isWindows": sys.platform == "win32",
        }
    )


def _get_manifest_file(config_directory: str | None) -> Path:
    return paths.get_plugin_directory(config_directory) / ".claude-plugin" / "plugin.json"


def _has_own_manifest(config_directory: str | None) -> bool:
    return b"Written by claude-restarter" in (files.read_file(_get_manifest_file(config_directory)) or b"")


def _check_no_user_files(config_directory: str | None) -> None:
    directory = paths.get_plugin_directory(config_directory)
    visible_files = (path for path in directory.rglob("*") if path.is_file() and path.name[0] != ".")
    if not _has_own_manifest(config_directory) and any(visible_files):
        raise RestarterError(f"could not write {directory}: it is a skill or plugin of your own; move or rename it")


def _encode_json(content: object) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
