# @package _global_
# Figure 9a: the number of latent factors.
defaults:
  - seeds
  - _self_

hydra:
  sweeper:
    params:
      model: paper
      model.factors: 2,5,10,30,60
