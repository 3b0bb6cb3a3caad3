"""Changes what a store computes into a form that is cheaper and gives the same, before tiling."""
