"""What emitted programs call. Each gets a copy of the definitions that it uses.

So these files import only torch, the standard library, each other and a pipeline's instructions,
and no two of them define the same name.
"""
