# Table 11, unit-strong.
defaults:
  - lexical_base
  - _self_

loss: { unit: 0.3, temperature: 0.1 }
