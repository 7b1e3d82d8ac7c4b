# `claude` resumes by itself after a usage limit; `CLAUDE_RESTARTER=off claude` does not.
# `claude-restarter uninstall` removes this.
function claude_restarter_launch
    set -l CLAUDE_RESTARTER_PYTHON @PYTHON@
    set -l CLAUDE_RESTARTER_START @START@
    if test -e @DISABLED@; or test -e @UNINSTALLED@
        command $argv
        return $status
    else if test -x $CLAUDE_RESTARTER_PYTHON
        CLAUDE_RESTARTER_LC_CTYPE="$LC_CTYPE" $CLAUDE_RESTARTER_PYTHON -ESP -Xutf8 -c $CLAUDE_RESTARTER_START \
            @PACKAGES@ @STATE@ $argv
        and return 0
        set -l CLAUDE_RESTARTER_STATUS $status
        # The status is Claude Code's, unless Python itself cannot start.
        /bin/sh -c 'trap "" INT; [ ! -x "$0" ] || "$0" -ESP -c "" 2>/dev/null' $CLAUDE_RESTARTER_PYTHON
        if builtin contains $status 0 130
            return $CLAUDE_RESTARTER_STATUS
        end
    end
    builtin echo 'claude-restarter: could not start its Python, so this session is not watched; install it again' >&2
    test -t 1; and test -t 2; and command sleep 3
    command $argv
end
# An alias can replace any command that is not a reserved word, so those are called through `builtin`.
if builtin functions -q claude; and not builtin functions claude | string match -q '*so this session is not watched*'
    # An alias is a function in fish. It is kept, and each command in it that starts Claude Code goes through ours.
    set -l text '(?>\x5c.|(?<!\S)#[^\n]*|"(?:\x5c.|[^"\x5c])*"|\x27(?:\x5c.|[^\x27\x5c])*\x27|.)'
    set -l assignment '(?:\w+=(?>\x5c.|"(?:\x5c.|\$\([^)]*\)|[^"\x5c])*"|\x27(?:\x5c.|[^\x27\x5c])*\x27|\([^)]*\)|[^\s;])* +)'
    set -l start '[;|&(\n]\h*(?:(?:and|or|not|if|else|while|begin|time)\h+)*'$assignment'*'
    set -l code (builtin functions claude | string replace -r '^(\h*)env +('$assignment'+)(?=claude\s)' '$1$2command ' | string collect)
    set code (string replace -ar -- "(?s)\G($text*?$start)command +(?=claude[\s;])" '$1claude_restarter_launch ' $code | string collect)
    string replace -ar -- \
        '(?m)(?<!\x5c\n)^(\h*'$assignment'*)(?:(?=(?:env|nice|npx|bunx|caffeinate) .*claude)|(?=[/~$"\']|\./)(?=.*/claude["\']?\s))' \
        '$1claude_restarter_launch ' $code | builtin source
else
    function claude
        claude_restarter_launch claude $argv
    end
end
