"""Files generated from run directories: metric records, plots, videos and ONNX models."""
