"""From a graph to a `Plan`: passes, then scheduling. Also the export to ONNX. Internal."""
