# What train.yaml and compare.yaml share.
seed: 0
tuning_trials: 40  # the settings that each method may try on validation
plugins: []        # Python files that register methods of your own

# ddl makes its own run folder, and only once the settings and the data have been checked.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}/private
    subdir: .
  job:
    chdir: false
