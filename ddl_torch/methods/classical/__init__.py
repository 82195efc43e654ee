"""Direct reconstructions, linear filters and variational solvers."""
