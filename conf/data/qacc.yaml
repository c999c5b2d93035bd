defaults:
  - /benchmark_defaults@_global_
  - _self_

name: qacc
benchmarks: [qacc]
