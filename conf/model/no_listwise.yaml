# Table 11, w/o unit-listwise.
defaults:
  - lexical_base
  - _self_

loss: { unit: 0.0 }
