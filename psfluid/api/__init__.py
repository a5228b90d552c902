"""Fluid's names, as thin builders of Programs."""
