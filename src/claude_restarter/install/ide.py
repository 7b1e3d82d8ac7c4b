"""The editor integration in Claude Code's config directory: the plugin, auto-continue and a slash command."""

import json
import os
import shlex
import sys
from pathlib import Path

import msgspec

from claude_restarter import paths
from claude_restarter.errors import RestarterError
from claude_restarter.install import plugin
from claude_restarter.system import files

AUTO_CONTINUE_SETTING = "autoContinueAtUsageLimit"
_SIGNATURE = b"<!-- Written by claude-restarter"
# Claude Code runs the shell command before it calls the model, so the slash command also works during a limit.
_COMMAND_TEMPLATE = """\
---
description: Show what claude-restarter is waiting for, or turn it off or on
argument-hint: "[off | on]"
disable-model-invocation: true
allowed-tools:
  - {permission}
---
<!-- Written by claude-restarter; `claude-restarter ide disable` removes it. -->

!`{program} ide slash '$ARGUMENTS'`

Show the text above to the user as it is. Do nothing else.
"""


class _SettingChange(msgspec.Struct, frozen=True, kw_only=True):
    """An entry of ide.json: the auto-continue setting's `original` value (None if unset), and the value `written`."""

    original: object = None
    written: bool


def get_settings_file(config_directory: str | None = None) -> Path:
    """Return the path of settings.json in `config_directory`, which defaults to the one in the environment."""
    return paths.get_claude_directory(config_directory or paths.get_config_dir_variable()) / "settings.json"


def get_command_file(config_directory: str | None = None) -> Path:
    """Return the path of the slash command in `config_directory`, which defaults to the one in the environment."""
    return get_settings_file(config_directory).parent / "commands" / "claude-restarter.md"


def read_auto_continue_setting(config_directory: str | None = None) -> object:
    """Return the JSON value of the auto-continue setting in `config_directory`, or None if it is unset."""
    return files.read_json_object(get_settings_file(config_directory)).get(AUTO_CONTINUE_SETTING)


def has_slash_command() -> bool:
    """Return whether the slash command file exists and was written by claude-restarter."""
    return _SIGNATURE in (files.read_file(get_command_file()) or b"")


def install_integration() -> None:
    """Install the slash command and the plugin, and enable auto-continue."""
    files.read_json_object(get_settings_file())  # Raises for a malformed file, before anything is changed.
    files.edit_file(get_command_file(), _render_slash_command)
    plugin.install_plugin(paths.get_config_dir_variable())
    _set_auto_continue(True)


def disable_integration() -> None:
    """Remove the slash command and the plugin, and disable auto-continue."""
    plugin.remove_plugin(paths.get_config_dir_variable())
    _set_auto_continue(False)
    _remove_slash_command(None)


def list_changed_directories() -> list[str]:
    """Return Claude Code's config directories that `ide install` or `ide disable` has modified."""
    current_directories = [str(get_settings_file().parent)] if has_slash_command() else []
    return list(dict.fromkeys([*files.read_json_object(paths.get_ide_changes_file()), *current_directories]))


def is_original_setting_unknown(config_directory: str) -> bool:
    """Return whether the setting is set in `config_directory` with no entry in ide.json, as up to version 2.0.1."""
    has_entry = config_directory in files.read_json_object(paths.get_ide_changes_file())
    return not has_entry and AUTO_CONTINUE_SETTING in files.read_json_object(get_settings_file(config_directory))


def undo_changes(config_directory: str) -> None:
    """Remove the command and the plugin from `config_directory`, and restore the setting unless the user changed it."""
    _remove_slash_command(config_directory)
    plugin.remove_plugin(config_directory)
    if (change := _load_change(config_directory)) is not None:
        files.set_json_key(get_settings_file(config_directory), AUTO_CONTINUE_SETTING, change.original)
    files.set_json_key(paths.get_ide_changes_file(), config_directory, None)


def _set_auto_continue(is_enabled: bool) -> None:
    config_directory = str(get_settings_file().parent)
    previous_change = _load_change(config_directory)
    original = previous_change.original if previous_change else read_auto_continue_setting()
    change = _SettingChange(original=original, written=is_enabled)
    files.set_json_key(paths.get_ide_changes_file(), config_directory, msgspec.structs.asdict(change))
    files.set_json_key(get_settings_file(), AUTO_CONTINUE_SETTING, is_enabled)


def _load_change(config_directory: str) -> _SettingChange | None:
    """Return the ide.json entry for `config_directory`; None if it is missing, invalid or overridden by the user."""
    try:
        change = msgspec.convert(
            files.read_json_object(paths.get_ide_changes_file()).get(config_directory), _SettingChange
        )
    except msgspec.ValidationError:
        return None
    return change if change.written is read_auto_continue_setting(config_directory) else None


def _remove_slash_command(config_directory: str | None) -> None:
    files.edit_file(
        get_command_file(config_directory), lambda content: None if _SIGNATURE in (content or b"") else content
    )


def _render_slash_command(old_content: bytes | None) -> bytes:
    """Return the slash command file's content. Raise RestarterError if `old_content` is the user's own command."""
    if old_content and _SIGNATURE not in old_content:
        raise RestarterError(f"could not write {get_command_file()}: it is a command of your own; move or rename it")
    # An editor's PATH rarely includes the directory of the `claude-restarter` executable.
    program = shlex.join([sys.executable, "-I", "-m", "claude_restarter"])
    permission = json.dumps(f"Bash({program} ide slash:*)", ensure_ascii=False)
    return os.fsencode(_COMMAND_TEMPLATE.format(program=program, permission=permission))
