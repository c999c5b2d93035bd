defaults:
  - common
  - data: null
  - candidates: null
  - _self_
  - override teacher: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

checkpoint: ??? # a run directory, a model directory or a .ckpt; or a list, to compare them
head: null # the class of a custom head, as {_target_: MODULE.CLASS}
