"""Fluid's names, as thin builders of Programs."""

import psfluid.api.arithmetic  # noqa: F401
