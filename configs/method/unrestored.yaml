name: unrestored
