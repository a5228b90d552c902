"""Scopes, places and the block compiler."""
