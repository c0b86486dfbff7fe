"""Reading a model, and what is known about its tensors before it runs."""
