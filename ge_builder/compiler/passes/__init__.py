"""Each pass edits one inferred graph in place and keeps its types valid. None drops a write or a communication."""
