"""psfluid."""
