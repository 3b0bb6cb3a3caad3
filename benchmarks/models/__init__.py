"""Whole models and fused functions under `torch.compile(backend="tilery")`."""
