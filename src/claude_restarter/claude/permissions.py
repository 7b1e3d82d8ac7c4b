"""The options and variables that resume a conversation with no wider permissions than it had when it stopped.

They are redacted for storage, so that a record holds no prompt text and no secret.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from claude_restarter.claude.arguments import (
    DESCRIPTOR_PREFIXES,
    KNOWN_OPTIONS,
    OPTIONAL_VALUE_OPTIONS,
    VARIADIC_OPTIONS,
    Arguments,
    Option,
    get_option_value,
    remove_options,
    replace_options,
    serialize_options,
)
from claude_restarter.claude.runtime import ObservedMode
from claude_restarter.claude.summary import TranscriptSummary

_INLINE_TEXT_OPTIONS = {
    "--append-subagent-system-prompt", "--append-system-prompt", "--client-data-url", "--host-provided-context",
    "--json-schema", "--launch-model-request", "--lead-verify-key", "--managed-settings", "--metadata",
    "--plan-mode-instructions", "--plugin-url", "--sandbox-settings", "--system-prompt",
}  # fmt: skip
_FILE_OR_INLINE_OPTIONS = {"--agents", "--mcp-config", "--settings"}
_FILE_OPTIONS = _FILE_OR_INLINE_OPTIONS | {
    "--append-subagent-system-prompt-file", "--append-system-prompt-file", "--checkout-stand-in",
    "--host-provided-context-file", "--plugin-dir", "--plugin-dir-no-mcp", "--project-config-root",
    "--system-prompt-file",
}  # fmt: skip
_PATH_OPTIONS = _FILE_OPTIONS | {"--add-dir", "--debug-file"}
_RULE_OPTIONS = {"--allowed-tools", "--allowedTools", "--disallowed-tools", "--disallowedTools"}

# Listed among the dropped options if the dropped part of inline settings contains no restriction.
PARTIAL_SETTINGS = "--settings (in part)"
_PREFERENCE_KEYS = {
    "$schema", "alwaysThinkingEnabled", "apiKeyHelper", "attribution", "autoContinueAtUsageLimit", "effortLevel", "env",
    "includeCoAuthoredBy", "language", "model", "outputStyle", "spinnerTipsEnabled", "statusLine", "theme", "tui",
    "verbose",
}  # fmt: skip
_GRANT_KEYS = {"allow", "additionalDirectories"}

RESTRICTING_NAME = re.compile(
    r"ENABLE_CLAUDEAI_MCP_SERVERS|CLAUDE_(?!RESTARTER)\w*(DISABLE|RESTRICT|STRICT_|SAFE_MODE|SIMPLE|SCRUB|FORCE_SANDBOX"
    r"|PLAN_MODE|MAX_TURNS|MAX_SUBAGENT|SETTINGS_PATH|DENY|_ONLY|SHELL_PREFIX|ALLOWLIST|PLUGIN_DIRS|PERFORCE"
    r"|IGNORE_PERSISTED_TRUST)\w*"
)
# Some variables match both patterns: a mode that disables customizations also disables hooks.
WIDENING_NAME = re.compile(
    r"CLAUDE_\w*(SAFE_MODE|SIMPLE|SANDBOXED|PERMISSION|SETTINGS_PATH|PLUGIN_DIRS|_DENY\b|_RECHECK)\w*"
)
_FRONTMATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)
# A YAML value continues over indented lines, list items, comments and blank lines.
_DENY_RULES_KEY = re.compile(r"""(?im)^["']?disallowed-?tools["']? *:(.*(?:\n(?:[ \t\r#-].*)?$)*)""")
_RULE_OR_COMMENT = re.compile(r"([\w*][\w*-]*(?:\((?:[^()]|\([^()]*\))*\))?)|#.*")
_PATH_ROOT = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_BOOLEAN_OR_NUMBER = re.compile(r"[0-9]{1,6}|true|false|yes|no|on|off", re.IGNORECASE)

_MODE_FLAG, _BYPASS_FLAG = "--permission-mode", "--dangerously-skip-permissions"
# A higher rank allows more without a permission prompt. An unknown mode has rank 1.
MODE_RANKS = {"plan": 0, "dontAsk": 2, "default": 3, "acceptEdits": 4, "auto": 5, "bypassPermissions": 6}

# Losing any other option, including an unknown one, may widen Claude's permissions.
_NON_RESTRICTING_OPTIONS = {
    "--add-dir", "--allowedTools", "--betas", "--channels", "--dangerously-load-development-channels", "--debug",
    "--debug-file", "--json-schema", "--message", "--metadata", "--rc", "--remote-control", PARTIAL_SETTINGS,
    "--mcp-config",  # Its fallback is --strict-mcp-config.
}  # fmt: skip
_OPTION_ALIASES = {"--allowed-tools": "--allowedTools", "--disallowed-tools": "--disallowedTools"}


def get_narrowest_mode(*modes: str | None) -> str | None:
    """Return the most restrictive of `modes`, ignoring None."""
    return min(filter(None, modes), key=lambda mode: MODE_RANKS.get(mode, 1), default=None)


def get_mode(options: list[Option]) -> str | None:
    """Return the permission mode that `options` request, or None."""
    if any(option.name == _BYPASS_FLAG for option in options):
        return "bypassPermissions"
    mode = get_option_value(options, _MODE_FLAG)
    return "default" if mode == "manual" else mode


def get_interactive_mode(options: list[Option], summary: TranscriptSummary, footer: ObservedMode | None) -> str | None:
    """Return the mode in which a session stopped, or the most restrictive candidate if the sources are ambiguous."""
    if footer is None:
        return get_narrowest_mode("default", summary.mode, get_mode(options))
    return footer.name if footer.at > summary.mode_at else get_narrowest_mode(footer.name, summary.mode)


def apply_mode(options: list[Option], mode: str | None) -> list[Option]:
    """Return `options` with a flag for `mode`, which overrides the settings and the mode that `--resume` restores."""
    if mode is None or mode == get_mode(options):
        return options
    return replace_options(remove_options(options, _BYPASS_FLAG), [Option(_MODE_FLAG, [mode])])


def apply_denials(options: list[Option], summary: TranscriptSummary) -> list[Option]:
    """Add to `options` the deny rules that a slash command or skill set for its turn: a new message clears them."""
    return _add_rules(options, "--disallowedTools", summary.denied_tools)


def parse_deny_rules(definition: str) -> list[str]:
    """Return the `disallowed-tools` in the frontmatter of `definition`, the text of a slash command or a skill."""
    frontmatter = _FRONTMATTER.match(definition)
    value = frontmatter and _DENY_RULES_KEY.search(frontmatter[1])
    return list(filter(None, _RULE_OR_COMMENT.findall(value[1]))) if value else []


def update_turn_options(options: list[Option], summary: TranscriptSummary) -> list[Option]:
    """Add to `options` the rules and model that a slash command or skill set, to finish the turn in a new process."""
    options = _add_rules(apply_denials(options, summary), "--allowedTools", summary.allowed_tools)
    return replace_options(options, [Option("--model", [summary.model])] if summary.model else [])


def apply_turn_options(options: list[Option], turn_options: list[Option]) -> list[Option]:
    """Append `turn_options`, a result of `update_turn_options`, to `options`. Its `--model` takes precedence."""
    return (remove_options(options, "--model") if get_option_value(turn_options, "--model") else options) + turn_options


def restore_options(
    options: list[Option], dropped: list[str], overrides: list[Option], summary: TranscriptSummary
) -> tuple[list[Option], list[str]]:
    """Return `options` with `overrides` and with fallbacks for the `dropped` names, and the names still missing."""
    override_names = {_normalize_name(option.name) for option in overrides}
    missing = [name for name in dropped if _normalize_name(name) not in override_names]
    fallbacks = [option for name in missing if (option := _build_fallback_option(name, options, summary))]
    options = remove_options(options, _MODE_FLAG, _BYPASS_FLAG) if get_mode(overrides) else options
    options = replace_options(options, fallbacks)
    # A repeatable option extends its stored values; any other option replaces them.
    replaced = override_names - VARIADIC_OPTIONS - {"--plugin-dir", "--plugin-dir-no-mcp"}
    still_missing = [name for name in missing if get_option_value(fallbacks, name) is None]
    return remove_options(options, *replaced) + overrides, still_missing


def select_restricting_flags(missing: list[str]) -> list[str]:
    """Return the option names in `missing` that may have restricted Claude."""
    return [name for name in missing if _normalize_name(name) not in _NON_RESTRICTING_OPTIONS]


def restore_environment(current: Mapping[str, str], stored: Mapping[str, str | None] | None) -> dict[str, str]:
    """Return the `current` environment with the `stored` values, and without new variables that widen permissions."""
    if stored is None:
        return dict(current)
    added = redact_environment(current).keys() - stored.keys()
    widening = {name for name in added if WIDENING_NAME.match(name)}
    kept = {name: value for name, value in current.items() if name not in widening}
    return kept | {name: value for name, value in stored.items() if value is not None}


def find_missing_variables(current: Mapping[str, str], stored: Mapping[str, str | None] | None) -> list[str]:
    """Return the restricting variables that are redacted in `stored` and unset in the `current` environment."""
    redacted = [name for name, value in (stored or {}).items() if value is None]
    return [name for name in redacted if RESTRICTING_NAME.match(name) and not current.get(name)]


def _build_fallback_option(name: str, options: list[Option], summary: TranscriptSummary) -> Option | None:
    if name == "--mcp-config":  # Otherwise a server in the settings could inherit a dropped server's name and grants.
        return Option("--strict-mcp-config", [])
    # Claude Code records the system prompt in parts: the custom prompt is first, and the appended prompt is last.
    parts = [] if get_option_value(options, "--system-prompt-snapshot") == "off" else summary.system_prompt
    if name == "--append-system-prompt" and parts:
        return Option(name, parts[-1:])
    return Option(name, parts[:1]) if name == "--system-prompt" and 0 < len(parts) <= 2 else None


def _add_rules(options: list[Option], name: str, rules: list[str]) -> list[Option]:
    existing = {value for option in options if _normalize_name(option.name) == name for value in option.values}
    return options + [Option(name, [rule], attached=True) for rule in dict.fromkeys(rules) if rule not in existing]


def _normalize_name(name: str) -> str:
    return _OPTION_ALIASES.get(name, name)


def redact_options(options: list[Option], directory: str) -> tuple[list[str], list[str]]:
    """Return the arguments of `options` that are safe to store, and the names of the options that lost values."""
    kept, dropped = [], []
    for option in options:
        if option.name == "--settings" and (restrictions := _extract_restrictions(option.values)):
            kept.append(option.with_values([restrictions]))
            dropped += [] if json.loads(restrictions) == json.loads(option.values[0]) else [PARTIAL_SETTINGS]
            continue
        public = option.with_values([value for value in option.values if not _may_be_private(option.name, value)])
        if public.values != option.values:
            dropped.append(option.name)
        if public.values or not option.values:
            kept.append(resolve_option_paths(public, directory))
    return serialize_options(kept), list(dict.fromkeys(dropped))


def redact_arguments(arguments: Arguments, start_directory: str = "") -> tuple[list[str], list[str]]:
    """Apply `redact_options` to the options in `arguments` that also apply when the conversation is resumed."""
    return redact_options(arguments.select_persistent_options(prompt=""), start_directory)


def resolve_option_paths(option: Option, directory: str) -> Option:
    """Return `option` with relative paths resolved against `directory`, so that they work from any directory."""
    if option.name not in _PATH_OPTIONS:
        return option
    prefix = directory and f"{directory.rstrip('/')}/"
    paths = [prefix + value if _is_path(value) and not _PATH_ROOT.match(value) else value for value in option.values]
    return option.with_values(paths)


def list_option_files(option: Option) -> list[str]:
    """Return the paths of the files and directories that `option` requires."""
    return [value for value in option.values if option.name in _FILE_OPTIONS and _is_path(value)]


def redact_environment(environment: Mapping[str, str]) -> dict[str, str | None]:
    """Return the variables in `environment` that affect permissions. Only booleans and numbers keep their values."""
    relevant = [item for item in environment.items() if RESTRICTING_NAME.match(item[0]) or WIDENING_NAME.match(item[0])]
    return {name: value if _BOOLEAN_OR_NUMBER.fullmatch(value) else None for name, value in relevant if value}


def _is_path(value: str) -> bool:
    return bool(value) and not value.lstrip().startswith(("{", "[", "~"))


def _may_be_private(name: str, value: str) -> bool:
    is_stream = value.startswith((*DESCRIPTOR_PREFIXES, "/dev/stdin"))
    if name not in KNOWN_OPTIONS or name in _INLINE_TEXT_OPTIONS or is_stream:
        return True
    if name in _FILE_OR_INLINE_OPTIONS and value.lstrip().startswith(("{", "[")):
        return True
    is_explicit_path = value.startswith((".", "~")) or _PATH_ROOT.match(value)
    return name in VARIADIC_OPTIONS | OPTIONAL_VALUE_OPTIONS and not is_explicit_path and _is_free_text(name, value)


def _is_free_text(name: str, value: str) -> bool:
    """Return whether `value` may be a prompt that a variadic option consumed, or a tool rule that quotes a command."""
    names, _, rule = value.partition("(")
    is_sentence = any(word[0].islower() and not word.startswith("mcp__") for word in names.split()[1:])
    return is_sentence or (name in _RULE_OPTIONS and any(marker in rule for marker in ("=", "://", "'", '"')))


def _extract_restrictions(values: list[str]) -> str | None:
    """Return the restrictions in inline settings as JSON, or None if any may be private or is not recognized."""
    try:
        settings = json.loads(values[0])
        restrictions = {key: value for key, value in settings.pop("permissions", {}).items() if key not in _GRANT_KEYS}
        permission_variables = redact_environment(dict.fromkeys(settings.get("env", {}), "1"))
        is_only_preferences = settings.keys() <= _PREFERENCE_KEYS and not permission_variables
        if is_only_preferences and all(map(_is_public_restriction, restrictions.values())):
            return json.dumps({"permissions": restrictions} if restrictions else {})
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        pass
    return None


def _is_public_restriction(value: Any) -> bool:
    rules = value if isinstance(value, list) else [value]
    return isinstance(value, bool) or not any(_may_be_private("--disallowedTools", rule) for rule in rules)
