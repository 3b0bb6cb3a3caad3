"""What can be known about values before a kernel runs, for every front end and back end."""
