"""Errors from gateways and third-party providers. The texts are synthetic, and their causes are model-labelled."""

import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from claude_restarter.claude.api_errors import parse_api_error
from claude_restarter.claude.banners import classify_banner, parse_banner
from claude_restarter.claude.stops import StopCause

HOUR_SECONDS = 3600
NOW = datetime(2027, 2, 10, 16, 17, tzinfo=UTC).timestamp()
CHICAGO = ZoneInfo("America/Chicago")
# How Claude Code 2.1.361 reports each HTTP status: the banner's template, and the transcript's fields.
REPORTS = {
    400: ("API Error: 400 {}", {"error": "unknown"}),
    401: ("Failed to authenticate. API Error: 401 {}", {"error": "authentication_failed"}),
    402: ("API Error: 402 {}", {"error": "unknown"}),
    403: ("API Error: 403 {}", {"error": "authentication_failed", "apiError": "request_forbidden"}),
    429: ("API Error: Request rejected (429) · {}", {"error": "rate_limit"}),
    503: ("API Error: 503 {}. This is a server-side issue, usually temporary.", {"error": "server_error"}),
}
STATEMENTS = {
    StopCause.DAILY_LIMIT: [
        (429, "Daily request limit exceeded"),
        (429, "Rate limit exceeded: free-models-per-day. Add 10 credits to unlock more requests"),
        (429, "Rate limit reached on tokens per day (TPD): Limit 100000, Used 99000. Please try again in 7m12s"),
        (429, "Quota exceeded for quota metric 'GenerateRequestsPerDayPerProject'"),
        (429, "Daily quota exceeded. The plan has 1000 requests per day and 60 requests per minute"),
        (429, "You have used all of today's requests"),
        (429, "You are out of credits for today"),
        (429, "今日额度已用完，请明天再试"),
        (402, "Daily quota exceeded, resets at midnight UTC"),
        (403, "daily_cost_limit_exceeded"),
    ],
    StopCause.WEEKLY_LIMIT: [(429, "7-day token allowance exhausted"), (403, "Weekly limit reached; upgrade to go on")],
    StopCause.MONTHLY_LIMIT: [
        (429, "Monthly token cap hit"),
        (403, "Your usage limit for this billing cycle is reached"),
        (503, "monthly quota exhausted"),
        (429, json.dumps({"error": {"code": "MONTHLY_LIMIT_EXCEEDED"}})),
    ],
    StopCause.FIVE_HOUR_LIMIT: [(429, "5h window exhausted. Try again in 35 minutes"), (429, "您已超过5小时用量")],
    StopCause.SPEND_LIMIT: [
        (400, "Budget has been exceeded! Current cost: 2"),
        (429, "ExceededBudget: Team=research over budget. Spend=101, Budget=100"),
        (403, "The spending limit of this key was reached"),
    ],
    StopCause.USAGE_LIMIT: [
        (429, "Quota exceeded"),
        (429, "Hourly request limit reached"),
        (429, "Limit for 12 hours reached"),
        (429, "No capacity for you on this model. It will reset after 4h32m."),
        (403, "Key limit exceeded"),
        (403, "The free tier of the model has been exhausted"),
        (401, "token quota exhausted"),
    ],
    StopCause.NO_CREDIT: [
        (429, "Your account is suspended due to insufficient balance"),
        (429, "You exceeded your current quota, please check your plan and billing details."),
        (429, "Your prepaid credits are depleted"),
        (429, "Account balance is too low"),
        (429, "Your subscription has expired"),
        (429, "余额不足或无可用资源包,请充值。"),
        (429, "Please top up to continue"),
        (429, "Insufficient balance. Please top up today"),
        (429, "Your account balance is $0.00"),
        (429, "All credits have been used"),
        (402, "Insufficient credits, and plans start at $5/month"),
        (403, "Your monthly subscription has expired"),
        (403, "Your 7-day trial has expired"),
        (403, "insufficient_user_quota"),
        (400, "Access denied: the account is in arrears"),
        (402, "This request requires more credits"),
    ],
    StopCause.THROTTLED: [
        (429, "Too many requests"),
        (429, "Resource has been exhausted (e.g. check quota)."),
        (429, "Quota exceeded: 60 requests per minute"),
        (429, "Quota exceeded: 60 requests/min, 1000 requests/day"),
        (429, "Token quota exceeded. Please retry after 20 seconds."),
        (429, "Rate limit exceeded, resets in 30s"),
        (429, "Usage limit reached for concurrent requests"),
        (429, "您当前使用该API的并发数过高，请降低并发"),
        (429, "Rate limited; see https://example.test/daily-quota-exceeded"),
        (403, "TPM limit exceeded"),
        (429, "You exceeded your current quota, please check your plan and billing details. Please retry in 34.5s"),
        (429, "Rate limit exceeded. Add credits to increase your rate limit."),
        (429, "Quota exceeded for example.test/online_prediction_requests_per_base_model"),
        (429, "Too many requests, upgrade to Pro for $20/month"),
    ],
    StopCause.SERVER_ERROR: [
        (503, "Connection reset by peer"),
        (503, "Daily maintenance is over in a moment"),
        (503, "Credit service timed out"),
        (503, "retry budget exhausted"),
        (503, "memory allocation failed: out of memory"),
    ],
}


def parse_stop(status, text, zone=CHICAGO):
    template, fields = REPORTS[status]
    return parse_api_error(fields, template.format(text), NOW, zone)


@pytest.mark.parametrize(
    ("expected", "status", "text"), [(cause, *case) for cause, cases in STATEMENTS.items() for case in cases]
)
def test_statement_determines_cause_in_transcript_and_on_screen(expected, status, text):
    assert parse_stop(status, text).cause is expected
    assert classify_banner(REPORTS[status][0].format(text)) is expected


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (400, "max_tokens exceeds the limit of 64000"),
        (400, "thinking.budget_tokens exceeds max_tokens"),
        (400, "The prompt exceeds the token budget"),
        (400, "Input length exceeded the session context limit"),
        (400, "Prompt tokens exceed the context window budget"),
        (403, "Token expired; tokens refresh on login"),
        (403, "It is not available on the monthly plan; access is limited to Pro"),
        (403, "Forbidden by policy"),
        (401, "The key expired 1 day ago"),
    ],
)
def test_refusal_without_quota_needs_user(status, text):
    assert parse_stop(status, text).kind == "needs-user"


@pytest.mark.parametrize(
    ("text", "expected_hours"),
    [
        ("Usage limit reached for 5 hour. Your limit will reset at 2027-02-11 03:17:00", 5),
        ("Usage limit reached for 5 hour. Your limit will reset at 2027-02-10 12:17:00", 2),
        ("Usage limit reached for 5 hour. Your limit will reset at 2027-02-11 03:17:00 +0800", 3),
        ("已达到 5 小时的使用上限。您的限额将在 2027-02-11 03:17:00 重置。", 5),
        ("Daily quota exceeded. It resets at 2027-02-12 00:00:00 CST", 24),
        ("Limit for 12 hours reached. Blocked until 2027-02-11 08:00", 12),
        ("Daily quota exceeded. Try again in 5 hours", 5),
        ("Daily quota exceeded. It resets at 2027-03-01 00:00 UTC", 24),
        ("Quota exceeded. Key valid until 2027-12-31T00:00:00Z. Your plan renews on 2027-03-01. Resets in 3 hours.", 3),
        ('Quota exceeded {"key_expires": "2027-12-31T00:00:00Z", "resetAt": "2027-02-10T20:17:00Z"}', 4),
        ("Your monthly plan has reached its 5-hour limit. Resets at 2027-02-11 03:17:00", 5),
        ('Quota exceeded {"reset_at": "2027-02-10T20:17:00Z"}', 4),
    ],
)
def test_reset_is_found_and_capped_at_named_window(text, expected_hours):
    assert parse_stop(429, text).resets_at == NOW + expected_hours * HOUR_SECONDS


def test_reset_in_claude_code_banner_is_not_capped():
    assert parse_banner("5-hour limit reached ∙ resets 4:17pm", NOW, CHICAGO).resets_at == NOW + 6 * HOUR_SECONDS


@pytest.mark.parametrize(
    ("error", "expected"),
    [("verification_required", StopCause.VERIFICATION_REQUIRED), ("max_output_tokens", StopCause.OUTPUT_TOO_LONG)],
)
def test_error_field_maps_to_cause(error, expected):
    assert parse_api_error({"error": error}, "API Error: 403 See your account page", NOW, UTC).cause is expected
