# Sections 3.2-3.5 and Table 9 of the Knot paper. Every value is pinned, so that a change of the
# defaults does not change this model.
width: null # the encoder's own, as in Eq. 14
layers: 3
dropout: 0.1
head: coverage
factors: 30
lexical: true
gate: true
rank_head: true
rho: 0.5
loss:
  unit: 0.2
  pair: 0.2
  entropy: 0.005
  gate: 5.0e-5
  temperature: 0.1
  entropy_temperature: 0.1
  margin: 0.1
lr: 1.0e-4
weight_decay: 1.0e-4
batch_size: 16
epochs: 5
patience: 2
select: mae

# The additions of the default model are disabled.
tokens: false
rivals: false
signals: []
cross_encoder: null
shortlist: null
embedding_weight: 1.0
feature_dropout: 0.0
anneal: false
