"""Engines that generate and score tokens with a local model.

`protocol` defines the interface and `backends` implements it. The other modules are components
of the backends:

- `prefix_tree`, `kv_cache`, `model_runner` and `speculative`: prefix sharing with tree attention.
- `flex_runner`, `block_mask` and `recurrence`: the same through the model's own layers, with
  FlexAttention.
- `fork_scheduler` and `cache_ops`: prefix sharing by copying a transformers cache.
- `decoding`: the batched greedy decoding loop.
- `token_scores` and `transfer`: results and copies that do not wait for a GPU.
- `linear` and `pipeline`: CPU matrix multiplication and pipelined forward passes.
"""
