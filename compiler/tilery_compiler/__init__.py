"""The tile IR, its passes and its back ends. Private: programs import `tilery`."""
