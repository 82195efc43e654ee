name: sr
scale: 2
vary: {}  # values that training draws from, such as task.vary.scale=[2,3,4]
