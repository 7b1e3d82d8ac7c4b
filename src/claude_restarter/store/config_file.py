"""The config file. Nothing in it can stop `claude`: an invalid value is reported, and its default is used."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
lazy import difflib

import msgspec
import regex

from claude_restarter import paths
from claude_restarter.claude.messages import find_prompt_problem
from claude_restarter.config import Config
from claude_restarter.errors import RestarterError
from claude_restarter.system import files
from claude_restarter.system.polling import FileSignature, get_signature

PATTERN_TIMEOUT_SECONDS = 0.2
_FIELDS = {field.encode_name: field for field in msgspec.structs.fields(Config)}
_ORDINARY_ANSWERS = ("The tests pass, and I have committed the change.", "Done. Anything else?")


class ConfigFile:
    """The settings in `path`, or in the default location, with `overrides` applied."""

    def __init__(self, path: Path | None = None, overrides: dict[str, Any] | None = None) -> None:
        self.candidate_paths = [path] if path else paths.list_config_paths()
        self._overrides = overrides or {}
        self._signatures: list[FileSignature] = []
        self.path = self.candidate_paths[-1]
        self.config, self.problems = parse_config(self._overrides)
        self.is_malformed = False
        self.reload_if_changed()

    def reload_if_changed(self) -> bool:
        """Return whether the file has changed. If it has become malformed, the last valid settings remain."""
        signatures = [get_signature(path) for path in self.candidate_paths]
        if signatures == self._signatures:
            return False
        self._signatures = signatures
        existing_paths = (path for path, signature in zip(self.candidate_paths, signatures, strict=True) if signature)
        self.path = next(existing_paths, self.candidate_paths[-1])
        try:
            self.config, problems = parse_config(files.read_json_object(self.path) | self._overrides)
            self.problems, self.is_malformed = [f"{self.path}: {problem}" for problem in problems], False
        except RestarterError as error:
            self.problems, self.is_malformed = [str(error)], True
        return True


class PatternMatcher:
    """Matches a text against the user's `customPatterns`, and drops a pattern that times out."""

    def __init__(self, patterns: tuple[str, ...], log_warning: Callable[[str], None]) -> None:
        self.patterns, self._usable_patterns, self._log_warning = patterns, list(patterns), log_warning

    def __call__(self, text: str) -> bool:
        """Return whether any pattern occurs in `text`."""
        for pattern in list(self._usable_patterns):
            try:
                if _search_text(pattern, text):
                    return True
            except TimeoutError:
                self._usable_patterns.remove(pattern)
                self._log_warning(f"customPatterns: {pattern!r} backtracks without end, and is ignored")
        return False


def parse_config(content: dict[str, Any]) -> tuple[Config, list[str]]:
    """Return the settings in the JSON object `content`, and an error message for each value that is ignored."""
    valid_values, problems = {}, list[str]()
    for key, value in content.items():
        if key == "customPatterns" and isinstance(value, list) and not find_value_problem(key, [""] * len(value)):
            value = [pattern for pattern in value if _validate_pattern(pattern, problems)]
        if key not in _FIELDS:
            problems += [_describe_unknown_key(key)] if len(problems) < len(_FIELDS) else []
        elif problem := find_value_problem(key, value):
            problems.append(f"{key} {problem}; the default is used")
        else:
            valid_values[key] = value
    return msgspec.convert(valid_values, Config), problems


def find_value_problem(key: str, value: object) -> str | None:
    """Return why `value` is invalid for `key`, as a predicate such as "must be …"; None if it is valid."""
    field_type = _FIELDS[key].type
    try:
        msgspec.convert(value, field_type)
    except msgspec.ValidationError, OverflowError:
        # A message can be private, and so can the arguments of `notifyCommand`.
        actual = f", got {msgspec.json.encode(value).decode():.40}" if _is_safe_to_log(key, value) else ""
        return f"must be {field_type.__metadata__[0].description}{actual}"
    return find_prompt_problem(value) if isinstance(value, str) else None


def _is_safe_to_log(key: str, value: object) -> bool:
    is_short_scalar = isinstance(value, int | float | None) or (isinstance(value, str) and value.isascii())
    return is_short_scalar and key != "notifyCommand"


def _validate_pattern(pattern: object, problems: list[str]) -> bool:
    """Return whether `pattern` is usable, and otherwise append the cause to `problems`."""
    try:
        if not isinstance(pattern, str):
            problem = "is not a string"
        elif _search_text(pattern, "") or all(_search_text(pattern, text) for text in _ORDINARY_ANSWERS):
            problem = "matches any text"
        else:
            return True
    except TimeoutError:
        problem = "backtracks without end"
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        problem = f"is not a valid regular expression ({error})"
    problems.append(f"customPatterns: {pattern!r:.80} {problem}, and is ignored")
    return False


def _search_text(pattern: str, text: str) -> bool:
    """Return whether `pattern` occurs in `text`. Raise `TimeoutError` after `PATTERN_TIMEOUT_SECONDS`."""
    return regex.search(pattern, text, regex.IGNORECASE, timeout=PATTERN_TIMEOUT_SECONDS) is not None


def _describe_unknown_key(key: str) -> str:
    (nearest_key,) = difflib.get_close_matches(key[:80], _FIELDS, n=1, cutoff=0)
    return f"unknown key {key!r:.80}; the nearest known one is {nearest_key}"
