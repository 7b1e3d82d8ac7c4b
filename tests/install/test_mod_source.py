"""Static checks of the mod. They need `installation.ts`, which `install` generates."""

import shutil
import subprocess
from pathlib import Path

import pytest

from support.sandbox import find_oldest_mod_claude

TSC_PATH = Path(__file__).parents[2] / "node_modules/.bin/tsc"  # `dev.py test` installs it.
PLUGIN_PATH = ".claude/skills/restarter"


@pytest.mark.parametrize("version", ["current", "oldest"])
def test_claude_code_validates_installed_plugin(installed_sandbox, version):
    """The oldest version refuses a module that names a newer event, or passes `$` to another file."""
    program = find_oldest_mod_claude() if version == "oldest" else "claude"
    result = installed_sandbox.run_command(program, "plugin", "validate", installed_sandbox.home / PLUGIN_PATH)
    assert (result.returncode, "register.ts" in result.stdout) == (0, True), result.stdout + result.stderr


def test_mod_passes_strict_type_check(installed_sandbox):
    directory = shutil.copytree(installed_sandbox.home / PLUGIN_PATH, installed_sandbox.root / "plugin")
    installed_sandbox.start_claude("--plugin-dir", str(directory))  # It writes its declarations and a tsconfig.json.
    installed_sandbox.wait_until((directory / "tsconfig.json").exists)
    command = [TSC_PATH, "--project", directory, "--strict", "--allowImportingTsExtensions", "--listFiles"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "hooks/register.ts" in result.stdout) == (0, True), result.stdout + result.stderr
