name: pnp
denoiser: ${method_default:pnp}  # or your own checkpoint of unet on the task denoise
strength: ${method_default:pnp}  # on the noise level that the denoiser is told; tuned on validation

# Null takes the task's default.
rounds: ${method_default:pnp}
first_level: ${method_default:pnp}
last_level: ${method_default:pnp}
prior_weight: ${method_default:pnp}
