"""Generated bindings. `v1` is what they call, and stays as it is; the rest writes them."""
