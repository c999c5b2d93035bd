# @package _global_
# Figure 9b: the depth of the set encoder.
defaults:
  - seeds
  - _self_

hydra:
  sweeper:
    params:
      model: paper
      model.layers: 0,1,2,3,4
