"""The subcommands of `pagedkv`, and what they share.

A command is a module that `cli.COMMANDS` lists. Its docstring is its help, and it has
`add_arguments(parser)` and `run(arguments) -> exit status`. It imports torch only inside `run`,
so that `--help` and mistakes are answered at once.
"""
