"""The Hydra applications `train` and `compare`, and the validation of their configs."""
