"""What scientific libraries need beyond their own pickling. Each is imported only if used."""
