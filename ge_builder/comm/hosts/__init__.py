"""Jobs of several hosts. Only this folder uses PyTorch, for gloo and its store, and only when there are several."""
