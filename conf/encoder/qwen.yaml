model: Qwen/Qwen2.5-1.5B-Instruct
pooling: mean
