# shellcheck shell=bash
if \alias claude >/dev/null 2>&1; then \echo "@GONE@" >&2; elif ! \typeset -f claude >/dev/null; then function claude { \echo "@GONE@" >&2; \test ! -t 2 || \command sleep 3; \command claude "$@"; }; fi
