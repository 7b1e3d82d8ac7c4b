# `claude -p` resumes by itself after a usage limit; the plugin sees to any other `claude`.
# `claude-restarter uninstall` removes this.
if ($ExecutionContext.SessionState.LanguageMode -ne 'FullLanguage') {
  Write-Warning 'claude-restarter: this PowerShell is restricted, so claude -p is not watched; use claude-restarter run'
} elseif (-not (Test-Path Function:claude) -or "$Function:claude" -match 'so this session is not watched') {
  function global:claude {
    Set-StrictMode -Off
    # A function gets other words than a program: no bare --, a,b as a list, 007 as 7, and -a:b as two. The call as
    # typed tells. The names here start with _, so that they hide no variable that the caller splats.
    $words = & {
      param([Collections.ArrayList]$_words, $_caller, $_call)
      try {
        $_script = $_caller.Position.StartScriptPosition.GetFullScript()
        $_typed = [Management.Automation.Language.Parser]::ParseInput($_script, [ref]$null, [ref]$null).Find({
            $args[0] -is [Management.Automation.Language.CommandAst] -and
            $args[0].Extent.StartLineNumber -eq $_call.ScriptLineNumber -and
            $args[0].Extent.StartColumnNumber -eq $_call.OffsetInLine
          }, $true)
        $_at = 0
        foreach ($_part in $_typed.CommandElements | Select-Object -Skip 1) {
          if ($_part.Splatted) {
            $_name = $_part.VariablePath.UserPath -replace '.*:'
            $_list = $ExecutionContext.SessionState.PSVariable.GetValue($_name)
            if ($_name -eq 'args') { $_list = (Get-Variable args -Scope 2).Value }
            $_at += $(if ($_list -is [Collections.IDictionary]) { 2 * $_list.Count } else { @($_list).Count }) - 1
          } elseif ($_part.ParameterName -eq '-') {
            $_words.Insert($_at, '--')
          } elseif ($_part -is [Management.Automation.Language.ArrayLiteralAst]) {
            $_words[$_at] = $_words[$_at] -join ','
          } elseif ($_part.Value -is [ValueType]) {
            $_words[$_at] = $_part.Extent.Text
          } elseif ($_part.Argument) {
            $_words[$_at] += $_words[$_at + 1] -join ','
            $_words.RemoveAt($_at + 1)
          }
          $_at++
        }
      } catch {
        # No call was typed, as when a host runs the function itself.
      }
      $_words | ForEach-Object { $_ } | Where-Object { $null -ne $_ }
    } $args (Get-PSCallStack)[1] $MyInvocation
    $words = [string[]]@($words)
    $piped = @($input)
    $program = @(Get-Command claude -CommandType Application, ExternalScript -ErrorAction Stop)[0]
    $python = @PYTHON@
    $packages = @PACKAGES@
    # npm's claude.ps1 has a claude.cmd beside it. Any other is the user's own, and Python would go round it.
    $isOwn = $program.Path -like '*.ps1' -and -not [IO.File]::Exists([IO.Path]::ChangeExtension($program.Path, 'cmd'))
    $isPrint = $words -cmatch '^(--print|--bg|--background|-[a-z]*p[a-z]*)$'
    $isWatched = $isPrint -and -not $isOwn -and (Test-Path -LiteralPath @DISABLED@, @UNINSTALLED@) -notcontains $true
    $hasRun = $false

    # What is piped to a function or from it is text to PowerShell, which would write and read it in a code page.
    $encodings = $global:OutputEncoding, [Console]::OutputEncoding
    try {
      $global:OutputEncoding = [Text.UTF8Encoding]::new($false)
      try { [Console]::OutputEncoding = $global:OutputEncoding } catch { $encodings[1] = $null }
      if ($isWatched -and [IO.File]::Exists($python) -and [IO.Directory]::Exists("$packages\claude_restarter")) {
        $unloadable = 0x20000001
        $code = "import sys`ntry: from claude_restarter.launch import from_powershell`n" +
          "except Exception: sys.exit($unloadable)`nfrom_powershell(sys.argv[1])"
        $start = '-EP', '-Xutf8', '-c', $code, @STATE@
        try {
          $env:CLAUDE_RESTARTER_WORDS = ConvertTo-Json -Compress $words
          if ($MyInvocation.ExpectingInput) { $piped | & $python @start } else { & $python @start }
          $status = $global:LASTEXITCODE
          # The status is Claude Code's, unless the package did not load or Python itself cannot start.
          $hasRun = $status -ne $unloadable
          if ($hasRun -and $status -and [IO.File]::Exists($python)) {
            & { $ErrorActionPreference = 'SilentlyContinue'; & $python -EP -c pass 2>$null }
            $hasRun = -not $global:LASTEXITCODE
          }
          $global:LASTEXITCODE = $status
        } catch [Management.Automation.ApplicationFailedException] {
          # Windows refused to start Python.
        } finally {
          $env:CLAUDE_RESTARTER_WORDS = $null
        }
      }
      if (-not $hasRun) {
        if ($isOwn -and $isPrint) {
          Write-Warning "claude-restarter: cannot run $($program.Path) itself, so this session is not watched"
        } elseif ($isWatched) {
          Write-Warning 'claude-restarter: is broken or gone, so this session is not watched; install it again'
        }
        $global:LASTEXITCODE = 0
        if ($MyInvocation.ExpectingInput) { $piped | & $program @words } else { & $program @words }
      }
    } finally {
      $global:OutputEncoding = $encodings[0]
      if ($encodings[1]) { [Console]::OutputEncoding = $encodings[1] }
    }

    # So that `claude -p ... && next` stops at a failure. PowerShell has no public way for a plain function to set $?.
    if ($global:LASTEXITCODE) {
      try {
        $hidden, $it = [Reflection.BindingFlags]'Instance, NonPublic', $ExecutionContext.GetType()
        $it = $it.GetField('_context', $hidden).GetValue($ExecutionContext)
        foreach ($name in 'CurrentCommandProcessor', 'CommandRuntime', 'PipelineProcessor') {
          $it = $it.GetType().GetProperty($name, $hidden).GetValue($it)
        }
        $it.GetType().GetProperty('ExecutionFailed', $hidden).SetValue($it, $true)
      } catch {
        # $LASTEXITCODE still tells.
      }
    }
  }
}
