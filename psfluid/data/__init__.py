"""Readers and feature encoding."""
