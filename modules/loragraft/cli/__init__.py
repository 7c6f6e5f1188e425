"""The `loragraft` command."""
