"""Models to and from other libraries: the hub, timm, transformers and ONNX."""
