"""The Open Inference Protocol and Triton's extensions to it, as a second adapter on the same repository."""
