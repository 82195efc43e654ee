defaults:
  - common
  - task: sr
  - data: default
  - method: lista
  - trainer: default
  - _self_
  - experiment: null
  - override hydra/job_logging: none

out: runs/train-${task.name}

hydra:
  help:
    app_name: ddl train
    header: "ddl train task=mri method=modl data.path=DIR out=RUN [trainer.max_steps=200 ...]"
