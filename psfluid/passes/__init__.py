"""Functions from Programs to Programs."""
