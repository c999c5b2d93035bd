# @package _global_
# Three trainings on the same labels, which the other sweeps build on.
baselines: []
data:
  seed: 0
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
