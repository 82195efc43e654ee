name: mri
acceleration: 4
mask: regular    # equispaced, random, variable_density, variable_density_2d or poisson
calibration: 24  # central lines, or the side of the central square in 2D; null is fastMRI's share
slices: 1        # neighbours that are measured together, for methods with a depth
vary: {}         # values that training draws from, such as task.vary.acceleration=[4,8]

# For raw data that are simulated from images.
coils: 8
noise: 0.01      # deviation of a complex sample, over the image's range
size: null       # resample slices to this side; null keeps their grid
resolution: 1.0  # the central share of k-space that is acquired along each axis
field: 1.0       # the central share of the columns that is encoded; the others fold over
