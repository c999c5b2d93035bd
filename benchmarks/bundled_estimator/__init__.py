"""The training data, the reader and the model card of the bundled estimator."""
