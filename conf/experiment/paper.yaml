# @package _global_
# The Knot paper's whole set-up, for one A100 with 80 GB.
defaults:
  - override /data: mixed
  - override /candidates: paper
  - override /encoder: qwen
  - override /model: paper

teacher:
  model: Qwen/Qwen3.5-35B-A3B
judge:
  model: ${oc.select:teacher.model,null}
  revision: ${teacher.revision}
  dtype: ${oc.select:teacher.dtype,auto}
candidates:
  generator:
    model: ${oc.select:teacher.model,null}
    revision: ${teacher.revision}
    dtype: ${oc.select:teacher.dtype,auto}
  retrieval:
    corpus: wikimedia/wikipedia
    corpus_config: 20231101.en
labels:
  alpha: 0.4
  train_on: retained
trainer:
  accelerator: gpu
