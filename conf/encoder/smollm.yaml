model: HuggingFaceTB/SmolLM2-135M-Instruct
pooling: mean
