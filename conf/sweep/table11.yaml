# @package _global_
# Table 11: the training objectives.
defaults:
  - seeds
  - _self_

hydra:
  sweeper:
    params:
      model: paper,lexical_base,unit_strong,pair_rank,no_listwise
