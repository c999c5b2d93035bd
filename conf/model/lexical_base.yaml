# Table 11, lexical-fusion base.
defaults:
  - paper
  - _self_

rank_head: false
loss: { unit: 0.1, temperature: 0.2, pair: 0.0, entropy: 0.0 }
