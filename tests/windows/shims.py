"""The variants of claude.cmd, as npm, pnpm and users write them."""

_NPM_HEADER = r"""@ECHO off
GOTO start
:find_dp0
SET dp0=%~dp0
EXIT /b
:start
SETLOCAL
CALL :find_dp0
"""
_PNPM_HEADER = r"""@SETLOCAL
@IF NOT DEFINED NODE_PATH (
  @SET "NODE_PATH=C:\pnpm\node_modules"
) ELSE (
  @SET "NODE_PATH=C:\pnpm\node_modules;%NODE_PATH%"
)
"""
NPM_PROGRAM = rf"""{_NPM_HEADER}"%dp0%\package\claude.exe"   %*
"""
NPM_SCRIPT = rf"""{_NPM_HEADER}
IF EXIST "%dp0%\node.exe" (
  SET "_prog=%dp0%\node.exe"
) ELSE (
  SET "_prog=node"
  SET PATHEXT=%PATHEXT:;.JS;=;%
)

endLocal & goto #_undefined_# 2>NUL || title %COMSPEC% & "%_prog%" --no-warnings "%dp0%\package\cli.js" %*
"""
PNPM_PROGRAM = rf"""{_PNPM_HEADER}@"%~dp0\package\claude.exe"   %*
"""
PNPM_SCRIPT = rf"""{_PNPM_HEADER}@IF EXIST "%~dp0\node.exe" (
  "%~dp0\node.exe"  --no-warnings "%~dp0\package\cli.js" %*
) ELSE (
  @SET PATHEXT=%PATHEXT:;.JS;=;%
  node  --no-warnings "%~dp0\package\cli.js" %*
)
"""
ONE_LINE = r'@"%~dp0package\claude.exe" %*'
WRAPPER = r"""@echo off
set ANTHROPIC_MODEL=chosen-by-the-wrapper
"%~dp0package\claude.exe" %*
"""
