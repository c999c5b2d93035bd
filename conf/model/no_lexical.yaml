# Table 4, w/o Lex.
defaults:
  - paper
  - _self_

lexical: false
