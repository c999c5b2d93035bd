"""The Lightning modules, losses, callbacks and `train_estimator`."""
