"""`tilery check`: finds every mistake in specs and kernels that shows without running them."""
