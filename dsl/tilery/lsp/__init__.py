"""`tilery lsp`, the language server.

The server itself only parses. Kernels are lowered and compiled in two child processes, so that no
text can keep it from answering, and so that the quick checks never wait for the full ones.

server.py      the protocol's requests
convert.py     our values as the protocol's
checks.py      when each document is checked, and which findings still stand
workers.py     a child process
analysis.py    what it does: checks a document
facts.py       the types, shapes and axes that lowering saw
tile.py        what the names at a place of a `.tile` file are
outline.py     what such a file defines
builtins.py    the built-in functions
spec.py        what the keys and names at a place of a spec are
yaml_paths.py  under which keys that place lies
symbols.py     what those give, from which all answers are made
documents.py   texts, places in them, and the files that they name
"""
