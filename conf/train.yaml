defaults:
  - common
  - data: starter
  - candidates: null
  - model: default
  - encoder: minilm
  - logger: tensorboard
  - _self_
  - experiment: null
  - sweep: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

data:
  seed: ${seed}
