# Table 4, w/o Latent: the additive head of Eq. 41.
defaults:
  - paper
  - _self_

head: additive
