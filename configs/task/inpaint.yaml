name: inpaint
missing: 0.5  # the share of pixels that are lost
hole: 1       # the side of the squares that they are lost in
noise: 0.0    # deviation of white Gaussian noise, over the image's range
vary: {}      # values that training draws from, such as task.vary.hole=[1,4,8]
