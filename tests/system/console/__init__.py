"""The console in real Chromium, against one installation on the small internet."""
