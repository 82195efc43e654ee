# Arguments of Lightning's Trainer. Add others with a plus: +trainer.max_time=00:02:00:00
max_steps: null  # null takes each method's recipe.steps
accelerator: auto
enable_progress_bar: true
