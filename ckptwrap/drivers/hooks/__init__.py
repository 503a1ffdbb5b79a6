"""Programs that write checkpoints of their own."""
