"""PyTorch programs as graphs, through `torch.export`. Only `api` can be imported where torch is absent."""
