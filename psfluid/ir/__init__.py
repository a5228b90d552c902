"""Plain data: programs, types and tensors."""
