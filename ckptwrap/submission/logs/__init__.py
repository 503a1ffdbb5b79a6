"""Job logs: files → events → lives → accounts of time → findings → text, JSON or a plot."""
