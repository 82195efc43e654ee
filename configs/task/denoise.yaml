name: denoise
noise: 0.05  # deviation of white Gaussian noise, over the image's range
vary: {}     # values that training draws from, such as task.vary.noise=[0.02,0.05,0.1]
