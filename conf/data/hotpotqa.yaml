name: hotpotqa
benchmarks: [hotpotqa]
