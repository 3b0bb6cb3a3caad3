"""`tilery profile`.

measuring.py   runs a call's kernels with counters, and then under the target's profiler
report.py      gathers what that found by source line
text.py        shows it in a terminal; page.py, with roofline.py, as HTML
"""
