# shellcheck shell=bash disable=SC1091,SC2016
\test ! -r @FILE@ || \. @FILE@
\test -r @FILE@ || \eval @FALLBACK@
