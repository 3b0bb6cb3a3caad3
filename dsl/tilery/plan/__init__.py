"""Works out what a call must allocate, compile and launch. Nothing here runs a kernel."""
