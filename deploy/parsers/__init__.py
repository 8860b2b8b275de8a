"""How a model spells JSON, tool calls and reasoning: a grammar to hold it to, and a reader."""
