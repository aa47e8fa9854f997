"""The bounds past which metatf refuses, all set above what real models need."""

FILE_BYTES = 2**31 - 1
"""The largest graph file. Protocol buffers allow no more."""

TEXT_FILE_BYTES = 2**28
"""The largest text graph file. Parsing one takes about a second per megabyte."""

PADDED_CONSTANT_ELEMENTS = 2**27
"""The most elements to decode for a constant that lists a few values and repeats the last."""

OUTPUTS_PER_OP = 2**20
"""The most outputs that one op may declare."""

PATTERN_NESTING = 100
"""How deep `any_of`, `bind`, `sum_of` and `product_of`, or a pattern's text, may nest."""

PATTERN_CHARACTERS = 20_000
"""The longest text of a pattern or rule on the command line."""

MATCH_ATTEMPTS = 1_000_000
"""How many alternatives, such as orders of operands, one pattern may try at one place."""

STEPS_PER_NODE = 10_000
"""How many rewrites one node may set off, on top of one for each node of its graph."""

PASSES = 100
"""How many passes over a graph the rules have to settle in."""
