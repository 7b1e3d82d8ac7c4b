import pytest

from claude_restarter.config import Config
from claude_restarter.store.config_file import ConfigFile, PatternMatcher, parse_config

CONTENT = '{\n  "marginSeconds": 7\n}\n'


def load_config_file(tmp_path, data):
    (tmp_path / "config").write_bytes(data)
    return ConfigFile(tmp_path / "config")


@pytest.mark.parametrize(
    "data", [CONTENT.encode("utf-8-sig"), CONTENT.encode("utf-16"), CONTENT.replace("\n", "\r\n").encode()]
)
def test_byte_order_mark_and_crlf_are_accepted(tmp_path, data):
    config_file = load_config_file(tmp_path, data)
    assert (config_file.config, config_file.problems) == (Config(margin_seconds=7), [])


@pytest.mark.parametrize("data", [b"", b" \r\n", b"\xef\xbb\xbf"])
def test_empty_file_yields_defaults(tmp_path, data):
    config_file = load_config_file(tmp_path, data)
    assert (config_file.config, config_file.problems) == (Config(), [])


@pytest.mark.parametrize(
    ("data", "expected_problem"),
    [
        (b'{\n"a": 1,\n\n}', "line 2 has a trailing comma"),
        (b'{\n\n// why\n"a": 1}', "line 3 has a comment"),
        (b'{\n"a": "\xe9"}', "line 2 is not UTF-8"),
        (b'{"a"', "line 1, column 5"),
        (b"[]", "must open a JSON object"),
        (b"[" * 500_000, "too large"),
        (b" " * 1_100_000, "larger than 1 MB"),
    ],
    ids=range(7),
)
def test_malformed_file_is_reported_and_last_valid_settings_remain(tmp_path, data, expected_problem):
    config_file = load_config_file(tmp_path, CONTENT.encode())
    config_file.path.write_bytes(data)
    assert config_file.reload_if_changed() and not config_file.reload_if_changed()
    assert (config_file.config.margin_seconds, expected_problem in config_file.problems[0]) == (7, True)


@pytest.mark.parametrize(
    ("key", "value", "expected_problem"),
    [
        *(("marginSeconds", value, "must be a number") for value in ("5", -1, True, float("nan"), 10**400, None)),
        ("retryMessage", " ", "is empty"),
        ("retryMessage", "/upgrade", "starts with /"),
        ("notifyCommand", "curl x", "list of strings"),
        ("keepAwake", "false", "true or false"),
        ("customPatterns", ["("], "not a valid regular expression"),
        ("customPatterns", ["(?a)(?u)x"], "not a valid regular expression"),
        ("customPatterns", [".+"], "matches any text"),
        ("customPatterns", ["limit|"], "matches any text"),
        ("customPatterns", [r"(.|.)*\d"], "backtracks"),
        ("marginSecond", 5, "nearest known one is marginSeconds"),
    ],
    ids=range(16),
)
def test_invalid_value_is_reported_and_replaced_by_default(key, value, expected_problem):
    config, (message,) = parse_config({key: value, "maxRetries": 3})
    assert (config, key in message, expected_problem in message) == (Config(max_retries=3), True, True)


def test_pattern_that_times_out_is_dropped_and_others_still_match():
    warnings = []
    matcher = PatternMatcher((r"(x|xx)+y", r"(?<word>QUOTA)"), warnings.append)
    assert matcher("x" * 60 + " quota") and not matcher("x" * 60)
    assert len(warnings) == 1
