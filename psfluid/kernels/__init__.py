"""The few compiled loops that NumPy lacks."""
