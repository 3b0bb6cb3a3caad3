"""What a call's arguments are: their kinds, layouts and addresses, on the host or on a GPU."""
