"""From source text to tile IR.

tile_file.py      loads a `.tile` file, by parsing.py and tile_syntax.py
python_source.py  does the same for a Python function; ir_kernel.py takes IR in place of either
definitions.py    what both give: a syntax tree (nodes.py), and the names that it can see
lowering/         makes IR of a definition, for one specialization.py
padding/          masks the lanes outside an array, where their padding could change a result
signature.py      the parameters of kernels and ops; expressions.py computes their shapes
syntax_errors.py  words the parser's errors; recovery.py finds those after the first
formatting.py     `tilery fmt`
"""
