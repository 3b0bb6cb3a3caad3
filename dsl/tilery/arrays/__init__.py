"""The arrays that a call may hold, on the host or on a GPU, and how their elements lie."""
