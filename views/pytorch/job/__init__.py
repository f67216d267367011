"""A job file's PyTorch model: build it, check it, train it, and predict with it."""
