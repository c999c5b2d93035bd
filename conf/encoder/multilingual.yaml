# @package _global_
# One multilingual model as both the encoder and the cross-encoder; see docs/languages.md.
encoder:
  model: cross-encoder/mmarco-mMiniLMv2-L12-H384-v1
model:
  cross_encoder:
    model: ${encoder.model}
  # The reader requires the English cross-encoder. Without it, `links` improves the ranking.
  signals: [response, relevance, links]
