"""The causal language models of transformers as graphs for generation. Only `api` can be imported without torch."""
