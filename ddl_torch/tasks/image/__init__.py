"""Super-resolution, denoising, deblurring and inpainting."""
