"""One definition per operator."""
