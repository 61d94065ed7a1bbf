"""The command line. A command parses, calls the library, renders and sets the exit code.

Commands import the library when they run, so that `--help` and completion stay quick.
"""
