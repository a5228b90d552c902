"""The roles that a Fluid cluster script plays, on psfluid's own split, client and server. None imports Ray."""
