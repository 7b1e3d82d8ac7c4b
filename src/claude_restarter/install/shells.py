"""Shell support: the location of the rc files, the block that goes into them, and the function that it sources."""

import codecs
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from claude_restarter import paths
from claude_restarter.errors import RestarterError
from claude_restarter.install import programs
from claude_restarter.system import files, processes
from claude_restarter.system.commands import SITE_DIRECTORY, SUPPORTS_TMUX, get_shell_file

SUPPORTED_SHELLS = ("bash", "zsh", "fish") if SUPPORTS_TMUX else ("powershell",)
_EXTENSIONS = {"bash": "sh", "zsh": "sh", "fish": "fish", "powershell": "ps1"}
_BASH_LOGIN_FILES = (".bash_profile", ".bash_login", ".profile")
_ESCAPED_SINGLE_QUOTE = r"'\''"
_MISSING_FILE_WARNING = "claude-restarter: a file is gone, so this session is not watched; install it again"
_EXECUTION_POLICY_WARNING = (
    "Windows PowerShell 5 runs no profile here, so `claude -p` is not resumed in it. Use `claude-restarter run`, or"
    " allow scripts with `Set-ExecutionPolicy -Scope CurrentUser RemoteSigned` and install again."
)
_BASH_QUOTED_TEXT = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
_BASH_TOKEN = re.compile(rf"""#[^\n]*|\(\s*\)|[;&|()\n]|(?:{_BASH_QUOTED_TEXT}|[^\s;&|()'"\\])+""", re.DOTALL)
_BASH_COMMAND_PREFIXES = {";", "&", "|", "\n", "{", "then", "else", "do", "builtin"}


def detect_shell() -> str:
    """Return the supported shell that $SHELL names. Raise RestarterError if it names none."""
    name = os.path.basename(os.environ.get("SHELL", ""))
    for shell in SUPPORTED_SHELLS:
        if name.startswith(shell) or len(SUPPORTED_SHELLS) == 1:
            return shell
    raise RestarterError(f"could not detect the shell from SHELL={name!r}; use --shell {'|'.join(SUPPORTED_SHELLS)}")


def list_rc_files(shell: str, platform: str = sys.platform) -> list[Path]:
    """Return the files that need the block, so that every interactive `shell` on `platform` runs it."""
    home = Path.home()
    if shell == "powershell":
        return _list_enabled_powershell_profiles()
    if shell == "zsh":
        return [_find_zsh_directory() / ".zshrc"]
    if shell == "fish":
        return [Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config") / "fish" / "config.fish"]
    # On macOS every terminal starts a login shell.
    login_file = find_standalone_login_file() if platform == "darwin" else None
    return [login_file, home / ".bashrc"] if login_file else [home / ".bashrc"]


def list_candidate_rc_files(shell: str) -> list[Path]:
    """Return every rc file of `shell` to which this package, or the npm package, may have added a block."""
    if shell == "powershell":
        return _list_powershell_profiles()
    other_names = {"bash": _BASH_LOGIN_FILES, "zsh": (".zshrc",), "fish": ()}[shell]
    return list(dict.fromkeys([*list_rc_files(shell), *(Path.home() / name for name in other_names)]))


def get_skipped_profile_warning(shell: str, rc_files: list[Path]) -> str | None:
    """Return a warning if `shell` is PowerShell and `rc_files` omits one of its profiles, or else None."""
    return _EXECUTION_POLICY_WARNING if shell == "powershell" and rc_files != _list_powershell_profiles() else None


def find_standalone_login_file() -> Path | None:
    """Return the file that a bash login shell reads, or None if that file sources ~/.bashrc."""
    candidates = [Path.home() / name for name in _BASH_LOGIN_FILES]
    login_file = next(filter(Path.exists, candidates), candidates[0])
    return None if sources_bashrc(os.fsdecode(files.read_file(login_file) or b""), str(Path.home())) else login_file


def sources_bashrc(script: str, home: str) -> bool:
    """Return whether `script` sources .bashrc in `home`. It is parsed, not run; an ambiguous case is False."""
    bashrc_paths = {f"{directory}/.bashrc" for directory in ("~", "$HOME", "${HOME}", home)}
    tokens = ["\n", *_remove_function_bodies(_BASH_TOKEN.findall(script.replace("\\\n", "")))]
    return any(
        previous in _BASH_COMMAND_PREFIXES and command in (".", "source") and re.sub("[\"']", "", path) in bashrc_paths
        for previous, command, path in zip(tokens, tokens[1:], tokens[2:], strict=False)
    )


def render_rc_block(shell: str) -> bytes:
    """Return the body of the block for an rc file of `shell`. It is identical on every machine."""
    fallback = _quote_sh_code(_render_template("missing", "bash", GONE=_MISSING_FILE_WARNING).strip())
    function_file = _quote_home_relative(shell, paths.get_function_file(shell))
    return _render_template("block", shell, FILE=function_file, GONE=_MISSING_FILE_WARNING, FALLBACK=fallback)


def render_function(shell: str, portable: bool = False) -> bytes:
    """Return the code that defines the `claude` function in `shell`.

    With `portable`, for shared dotfiles, it locates the package through $HOME, which fails under `HOME=… claude`.
    """
    code = _render_template(
        "claude",
        shell,
        **_quote_installation_paths(shell, portable),
        STATE=_quote_home_relative(shell, paths.get_state_directory()),
        DISABLED=_quote_home_relative(shell, paths.get_disabled_marker()),
        UNINSTALLED=_quote_home_relative(shell, paths.get_uninstalled_marker()),
        START=_quote_argument(shell, _render_bootstrap_code()),
    )
    return _render_template("unaliased", shell, CODE=_quote_sh_code(code)) if _EXTENSIONS[shell] == "sh" else code


def render_function_file(shell: str) -> bytes:
    """Return the file that the block sources. Without a BOM, Windows PowerShell decodes it in the system code page."""
    return codecs.BOM_UTF8 * (shell == "powershell") + render_function(shell)


def format_source_command(shell: str, path: Path) -> str:
    """Return the command that sources the file at `path` in `shell`."""
    return f". {quote_powershell(str(path))}" if shell == "powershell" else f"source {shlex.quote(str(path))}"


def is_current_installation(shell: str, code: bytes) -> bool:
    """Return whether the function in `code`, of any version, calls this interpreter and this package."""
    code = code.replace(_ESCAPED_SINGLE_QUOTE.encode(), b"'") if _EXTENSIONS[shell] == "sh" else code
    code = code.replace(b"\n", b" ")
    return any(
        all(os.fsencode(f"{path} ") in code for path in _quote_installation_paths(shell, portable).values())
        for portable in (False, True)
    )


def quote_powershell(text: str) -> str:
    """Return `text` as a PowerShell string literal. Typographic single quotes are delimiters too, so are escaped."""
    return "'{}'".format(re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text))


def _quote_argument(shell: str, text: str) -> str:
    if shell == "powershell":
        return quote_powershell(text)
    if shell != "fish":
        return shlex.quote(text)
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _quote_sh_code(code: bytes) -> str:
    """Return `code` as one argument for bash and zsh."""
    return "'" + os.fsdecode(code).replace("'", _ESCAPED_SINGLE_QUOTE) + "'"


def _quote_home_relative(shell: str, path: str | Path) -> str:
    """Return an expression for `path` in `shell` that takes the home directory from the environment."""
    abbreviated_path = paths.abbreviate_path(path)
    if not abbreviated_path.startswith(f"~{os.sep}"):
        return _quote_argument(shell, abbreviated_path)
    suffix = _quote_argument(shell, abbreviated_path[1:])
    # Python's home directory is USERPROFILE, which differs from PowerShell's $HOME if the user has a home drive.
    return f"($env:USERPROFILE + {suffix})" if shell == "powershell" else f'"$HOME"{suffix}'


def _quote_installation_paths(shell: str, portable: bool) -> dict[str, str]:
    quote_path = _quote_home_relative if portable else _quote_argument
    return {"PYTHON": quote_path(shell, sys.executable), "PACKAGES": quote_path(shell, SITE_DIRECTORY)}


def _render_template(name: str, shell: str, **values: str) -> bytes:
    """Return the template `name` of `shell`, with each @KEY@ replaced from `values`."""
    template = Path(get_shell_file(f"{name}.{_EXTENSIONS[shell]}")).read_text()
    template = re.sub(r"(?m)^ *# shellcheck .*\n", "", template)
    return os.fsencode(re.sub(r"@([A-Z]+)@", lambda match: values[match[1]], template))


def _render_bootstrap_code() -> str:
    """Return the function's Python code. The fallback is a string literal, so a normal launch does not compile it."""
    bootstrap, fallback = (Path(get_shell_file(name)).read_text().strip() for name in ("start.py", "fallback.py"))
    return bootstrap.replace("FALLBACK", f'"""{fallback}"""')


def _remove_function_bodies(tokens: list[str]) -> list[str]:
    top_level_tokens, depth = [], 0
    for index, token in enumerate(tokens):
        preceding_tokens = [previous for previous in tokens[max(0, index - 3) : index] if previous != "\n"]
        if token == "{" and (depth or "()" in preceding_tokens[-1:] or "function" in preceding_tokens[-2:-1]):
            depth += 1
        elif token == "}" and depth:
            depth -= 1
        elif not depth:
            top_level_tokens.append(token)
    return top_level_tokens


def _find_zsh_directory() -> Path:
    """Return the directory of .zshrc. ZDOTDIR is often set in ~/.zshenv but not exported, so zsh is queried."""
    directory = os.environ.get("ZDOTDIR", "")
    if not directory and (Path.home() / ".zshenv").exists():
        with suppress(OSError, subprocess.SubprocessError):
            output = processes.run_command(["zsh", "-c", r'printf "\0%s" "$ZDOTDIR"'], 5, check=False)
            directory = os.fsdecode(output.partition(b"\0")[2])
    return Path(directory) if directory else Path.home()


def _list_powershell_profiles() -> list[Path]:
    """Return the profile paths of PowerShell 7 and Windows PowerShell 5, in that order."""
    directories = [paths.get_documents_directory() / name for name in ("PowerShell", "WindowsPowerShell")]
    return [directory / "Microsoft.PowerShell_profile.ps1" for directory in directories]


def _list_enabled_powershell_profiles() -> list[Path]:
    """Return the profiles that can run. By default Windows PowerShell 5 rejects a profile with an error."""
    # Otherwise it inherits this terminal's execution policy, and PowerShell 7's modules, which it cannot load.
    reset_script = r"$env:PSExecutionPolicyPreference = $null; $env:PSModulePath = $PSHOME + '\Modules'"
    execution_policy = programs.read_first_output_line(
        "powershell", "-NoProfile", "-NonInteractive", "-Command", f"{reset_script}; Get-ExecutionPolicy"
    )
    return _list_powershell_profiles()[: 2 if execution_policy in ("RemoteSigned", "Unrestricted", "Bypass") else 1]
