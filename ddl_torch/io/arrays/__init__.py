"""Array containers that are read lazily: NumPy, MATLAB, HDF5, BART and image stacks."""
