defaults:
  - common
  - task: sr
  - data: default
  - trainer: default
  - _self_
  - experiment: null
  - budget: null
  - override hydra/job_logging: none

# Names of configs under method/, shipped checkpoints or checkpoint files.
methods: "${per_family:{sr: [bicubic, linear, dual_dictionary, sr-lista, sr-vdsr],
  cbct_sr: [bicubic, linear, dual_dictionary, cbct-lista, cbct-vdsr],
  ct: [fbp, tv, dual_dictionary, ct-lista, ct-modl],
  ct_limited_angle: [fbp, tv, art_tv, art_tv_tdl],
  ct_low_dose: [fbp, unet],
  ct_from_mri: [fbp, tv, base_ct, guided_pairs],
  mri_from_ct: [zero_filled, tv, guided_pairs],
  mri: [zero_filled, sense, tv, dual_dictionary, mri-lista, mri-modl],
  default: [unrestored, tv, dictionary, dual_dictionary, lista]}}"

# Changes to single methods, such as settings.lista.atoms=64 or settings.modl.recipe.steps=500.
settings: {}

# Folders of reconstructions made elsewhere, as in reconstructions.bart=DIR.
reconstructions: {}
export: null  # a folder: write the measurements to reconstruct there, and run nothing

baseline: null  # what gains are measured against; null takes the best classical method on validation
folds: null     # of cross-validation; null takes 5 if one split would test under 8 subjects
seeds: null     # trainings of each method in each fold; null takes 3, or 1 with folds or in a sweep
jobs: null      # deal the methods, folds, seeds and sweep values out to so many jobs of hydra/launcher

scoring:
  border: 0         # pixels left out on each side
  eight_bit: false  # clip and round results to 256 levels first
  niqe: null        # also score NIQE: ct for the shipped model, or a model's .npz or .mat file

# One setting and the values at which to score every method:
#   sweep.views=[20,40]              a setting of the task
#   sweep.train_subjects=[1,2,4]
#   sweep.method.atoms=[64,256]      a setting of every method that has it
#   sweep.test.photons=[1e3,1e4]     a setting of the task that changes only after training
#   sweep.test.anatomy.legs=DIR      other test subjects
#   sweep.test.lesion=[0.02,0.05]    a small disc of this contrast in every test slice
sweep: {}
# For a sweep of cbct_sr's scale: also count bytes, and report which scales hold this PSNR.
threshold_db: null

out: runs/compare-${task.name}

hydra:
  help:
    app_name: ddl compare
    header: "ddl compare task=ct_few_view methods=[fbp,tv,lista,modl] data.path=DIR out=RUN"
