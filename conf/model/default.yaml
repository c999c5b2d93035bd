# The defaults of knot.config.ModelConfig.
