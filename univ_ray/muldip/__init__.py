"""`muldip` and `analyze`: source problems, a network on each, FSFT and fusion."""
