defaults:
  - /benchmark_defaults@_global_
  - _self_

name: squad
benchmarks: [squad]
