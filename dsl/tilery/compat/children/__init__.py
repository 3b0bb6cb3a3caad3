"""A folder for PYTHONPATH, with which `import triton` gives Tilery in any process."""
