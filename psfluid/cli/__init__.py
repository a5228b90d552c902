"""The `psfluid` command."""
