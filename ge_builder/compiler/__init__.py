"""From a graph to a `Plan`: passes, then scheduling. Also the cross-rank check and the export to ONNX. Internal."""
