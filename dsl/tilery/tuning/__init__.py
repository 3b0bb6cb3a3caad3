"""Times ops, and searches a spec's `tune.space` for the fastest settings."""
