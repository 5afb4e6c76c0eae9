"""Translation of a JAX function of images into an ONNX model. It has no dependency on networks or detectors.

`onnx_model.build_onnx_model` is the entry point. `graph` builds the nodes, with a rule from `rules` for each primitive.
`quantization` converts a network to int8, and `session` runs a model without importing JAX.
"""
