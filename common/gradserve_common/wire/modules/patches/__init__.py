"""Finds what the user's process has changed in its libraries, such as `nn.Linear.forward = …`, to change it again.

A patch may be older than our own import, so what a library should hold is read from its source text.

    sending       the steps that repeat each patch, and `surroundings`: modes and hooks around the call
    survey        walks all that the model's code can `reach`, and `watch` says when to walk it again
    originals     whether a name holds what its library put there, and `contents` the same for dicts and functions
    names         what a value's own name tells, and `decorators` who put a library's wrapper around it
    declarations  what a library's source binds to each name, and `authors` whose code a value is
"""
