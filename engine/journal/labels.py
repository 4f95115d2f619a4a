"""The labels of the decisions that more than one module knows. They are stored, so none may change.

One that ends in a space goes on with a name, an id or a path.
"""

UNWRITTEN = "doubted call"
"""The name and arguments of a call which no reply of its prompt holds: one in doubt from an
earlier prompt, or one that its approver corrected."""

APPROVAL = "requires_approval of "
FILTER = "the input_filter of "
NODE_INPUT = "input of "
NODE_PROMPT = "prompt of "
OUTPUT = "output"
PREPARE = "prepare "
QUESTION = "the question of "

# The keys that a call takes in the store, has used, and gives back.
KEYS, USED, UNUSED = "keys ", "used ", "unused "

# What budgets said.
QUOTE, LIMIT, REPEATS, OVERBILLED, LOST = "quote", "limit", "repeats", "overbilled", "lost"
