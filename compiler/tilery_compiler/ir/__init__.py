"""The tile IR: typed SSA over scalars and fixed-size tiles, with structured control flow."""
