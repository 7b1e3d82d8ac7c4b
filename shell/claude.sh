# shellcheck shell=bash
# `claude` resumes by itself after a usage limit; `CLAUDE_RESTARTER=off claude` does not.
# `claude-restarter uninstall` removes this.
if ! typeset -f claude >/dev/null || [[ $(typeset -f claude) == *'so this session is not watched'* ]]; then
  function claude {
    if [ "${1-}" = --claude-restarter-program ]; then shift; else set -- claude "$@"; fi
    local CLAUDE_RESTARTER_PYTHON=@PYTHON@ CLAUDE_RESTARTER_STATUS=0
    local CLAUDE_RESTARTER_START=@START@
    if [ -e @DISABLED@ ] || [ -e @UNINSTALLED@ ]; then
      command "$@"
      return
    elif [ -x "$CLAUDE_RESTARTER_PYTHON" ]; then
      CLAUDE_RESTARTER_LC_CTYPE=${LC_CTYPE-} "$CLAUDE_RESTARTER_PYTHON" -ESP -Xutf8 -c "$CLAUDE_RESTARTER_START" \
        @PACKAGES@ @STATE@ "$@" && return
      CLAUDE_RESTARTER_STATUS=$?
      # The status is Claude Code's, unless Python itself cannot start.
      if (trap '' INT && "$CLAUDE_RESTARTER_PYTHON" -ESP -c '' 2>/dev/null) || [ $? = 130 ] ||
        [ ! -x "$CLAUDE_RESTARTER_PYTHON" ]; then
        return "$CLAUDE_RESTARTER_STATUS"
      fi
    fi
    echo 'claude-restarter: could not start its Python, so this session is not watched; install it again' >&2
    if [ -t 1 ] && [ -t 2 ]; then command sleep 3; fi
    command "$@"
  }
  # An alias that names a file, or starts another program first, would never reach the function, so it is pointed there.
  if alias claude >/dev/null 2>&1; then
    function claude_restarter_alias {
      # shellcheck disable=SC2034
      local claude variables='' matched MATCH='' MBEGIN MEND match mbegin mend
      # NAME=VALUE and a space, where VALUE can hold quotes, escapes and substitutions.
      # shellcheck disable=SC2016
      local substitution='\$\([^)]*\)|\$\{[^}]*\}|`[^`]*`|\\.'
      local pattern="^[A-Za-z_][A-Za-z0-9_]*=($substitution|\"($substitution|[^\"\\\\])*\"|'[^']*'|[^ \"'\\\\;&|])* +"
      claude=$(alias claude)
      eval "${claude#alias }"
      claude=${claude#"${claude%%[! ]*}"}
      if [[ $claude == 'env '* && ${claude#env } =~ $pattern ]]; then claude=${claude#env }; fi
      while [[ $claude =~ $pattern ]]; do
        matched=${MATCH:-${BASH_REMATCH[0]}}
        variables=$variables$matched claude=${claude#"$matched"}
      done
      # `command claude` would skip the function, at the start or after another command.
      pattern='(^|[;&|] *)\\?command +(-- +)?claude( |;|$)'
      while [[ $claude =~ $pattern ]]; do
        matched=${MATCH:-${BASH_REMATCH[0]}}
        claude=${claude%%"$matched"*}${matched%%[\\c]*}claude${matched##*claude}${claude#*"$matched"}
      done
      # shellcheck disable=SC2139
      case $claude in
        [/~\$\"\']* | ./* | env\ * | nice\ * | npx\ * | bunx\ * | caffeinate\ *) alias claude="${variables}claude --claude-restarter-program $claude" ;;
        *) alias claude="$variables$claude" ;;
      esac
    }
    claude_restarter_alias
    unset -f claude_restarter_alias
  fi
fi
