# data.path, if given, is a directory with one subdirectory for each benchmark.
defaults:
  - /benchmark_defaults@_global_
  - _self_

name: mixed
benchmarks: [mmlu, medqa, truthfulqa, squad, hotpotqa]
