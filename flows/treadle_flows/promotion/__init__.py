"""Which model is in use: the registry, the checks before training and the gate after it."""
