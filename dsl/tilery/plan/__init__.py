"""Works out what a call must allocate, compile and launch. Nothing here runs a kernel.

planner.py      walks a spec, and makes the `Plan` of plan.py; tuned.py first picks its settings
binding.py      matches the arguments with a signature, in the names of scope.py
specializer.py  what the compiler is told about the arguments; variants.py lowers a kernel for it
outputs.py      fills for outputs that may stay unwritten; overlap.py finds inputs to copy
schedules.py    the steps of a declared kernel; evaluation.py runs its oracle instead
derivatives.py  its derived gradients, as specs
targets.py      which target runs a call; settings.py and options.py read what else is set
samples.py      a call made up from a test case, for tools; dry_run.py plans one without arrays
"""
