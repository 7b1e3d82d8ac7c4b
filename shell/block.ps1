if (Test-Path -LiteralPath @FILE@) { . @FILE@ } else { Write-Warning '@GONE@' }
