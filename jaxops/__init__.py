"""PaddlePaddle's operators as JAX primitives."""
