# @package _global_
# Table 4: the paper's model, and the same without each part.
defaults:
  - seeds
  - _self_

hydra:
  sweeper:
    params:
      model: paper,no_rank,no_lexical,no_latent,no_gate
