"""Row stores, in memory or mapped."""
