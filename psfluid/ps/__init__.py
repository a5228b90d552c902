"""The parameter server: its core, its stored format and its wire."""
