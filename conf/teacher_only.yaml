# For `knot score`, `knot review` and `knot audit`.
defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
