"""Jobs: who runs where. The only package that imports Ray, and lazily."""
