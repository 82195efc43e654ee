"""CT measurements and their simulation."""
