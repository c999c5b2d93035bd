name: mmlu
benchmarks: [mmlu]
