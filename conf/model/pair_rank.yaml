# Table 11, pair-rank.
defaults:
  - paper
  - _self_

rank_head: false
loss: { entropy: 0.0 }
