# The defaults of knot.config.EncoderConfig.
