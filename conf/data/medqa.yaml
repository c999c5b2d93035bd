name: medqa
benchmarks: [medqa]
