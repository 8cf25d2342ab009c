"""The error for bad input, which the command line prints as one line."""

import click


class Failure(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__("".join(x if x.isprintable() else " " for x in message))
