# Table 4, w/o Rank: the same model as Table 11's lexical-fusion base.
defaults:
  - lexical_base
