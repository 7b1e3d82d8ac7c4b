if test -r @FILE@; builtin source @FILE@; else if builtin functions -q claude; status is-interactive; and builtin echo "@GONE@" >&2
else; function claude; builtin echo "@GONE@" >&2; test -t 2; and command sleep 3; command claude $argv; end; end
