# All four sources, in the proportions of the paper's Table 2.
context: 3
retrieval:
  count: 5
generate: always
subquestions: 3
reasoning: 2
max_words: 40
max_units: 12
