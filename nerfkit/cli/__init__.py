"""The `nerfkit` command. Each subcommand is a module that parses, calls and prints.

A subcommand imports torch only inside `run`, so that help and usage errors come at once.
"""


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status. Imports come late, so that an early Ctrl-C is caught too."""
    try:
        from nerfkit.host.signals import Interrupts

        with Interrupts() as interrupts:
            from nerfkit.cli.commands import run

            return run(argv, interrupts)
    except KeyboardInterrupt:
        return 130
