# shellcheck shell=bash disable=SC2016
# The code is parsed with aliases turned off: the user may have one for any word in it.
CLAUDE_RESTARTER_CODE=@CODE@
\test -z "${ZSH_VERSION-}" || \emulate zsh +o aliases -c "$CLAUDE_RESTARTER_CODE"
\test -z "${BASH_VERSION-}" || \eval '
  \shopt -q expand_aliases && CLAUDE_RESTARTER_CODE+="shopt -s expand_aliases"
  \shopt -u expand_aliases
  \eval "$CLAUDE_RESTARTER_CODE"'
\unset CLAUDE_RESTARTER_CODE
