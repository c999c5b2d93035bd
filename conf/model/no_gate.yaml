# Table 4, w/o Gate.
defaults:
  - paper
  - _self_

gate: false
