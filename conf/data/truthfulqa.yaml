defaults:
  - /benchmark_defaults@_global_
  - _self_

name: truthfulqa
benchmarks: [truthfulqa]
