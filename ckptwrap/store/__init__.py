"""The checkpoint file. docs/format.md describes its bytes."""
