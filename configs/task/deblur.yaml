name: deblur
blur: 1.5    # deviation of a Gaussian, in pixels
noise: 0.01  # deviation of white Gaussian noise, over the image's range
vary: {}     # values that training draws from, such as task.vary.blur=[1,1.5,2]
