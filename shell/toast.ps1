$ErrorActionPreference = 'Stop'
$env:PSModulePath = $PSHOME + '\Modules'
$words = [Console]::In.ReadToEnd() | ConvertFrom-Json
$manager = [Windows.UI.Notifications.ToastNotificationManager, Windows.UI.Notifications, ContentType = WindowsRuntime]
$templates = [Windows.UI.Notifications.ToastTemplateType, Windows.UI.Notifications, ContentType = WindowsRuntime]
$content = $manager::GetTemplateContent($templates::ToastText02)
$lines = $content.GetElementsByTagName('text')
foreach ($at in 0, 1) { $lines.Item($at).InnerText = $words[$at] }
$app = '{1AC14E77-02E7-4E5D-B744-2EB1AE5198B7}\WindowsPowerShell\v1.0\powershell.exe'
$manager::CreateToastNotifier($app).Show([Windows.UI.Notifications.ToastNotification]::new($content))
