"""Train with PyTorch's own optimisers, in a loop whose body is the user's: what `mesh.torch.join` runs."""
