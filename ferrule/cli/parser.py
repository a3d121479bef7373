"""The argument parser that all commands share, and the choice of a subcommand."""

import argparse
import difflib
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ferrule.core.errors import ConfigError

T = TypeVar("T")

Command = Callable[[list[str]], int | None]
"""A function that parses its arguments and returns an exit status. Its docstring is its help."""

_FLAG_NAME = re.compile(r"--?[A-Za-z][\w-]*(\.[^\s=]*)?")  # with any dotted keys


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that takes underscores for hyphens and suggests the nearest flag.

    argparse's own errors quote the values around a wrong flag, and one of them may be an API key.
    """

    list_nargs: int | str = 1
    """How many values follow a flag that can be repeated. Taking several could swallow MODEL."""

    def __init__(self, command: str, description: str | None, positionals: str = "") -> None:
        prog = f"ferrule {command}".strip()
        usage = f"{prog} [options] {positionals}".strip()
        super().__init__(prog, usage, description, allow_abbrev=False)

    @property
    def flags(self) -> Mapping[str, argparse.Action]:
        """The action of each spelling of each flag."""
        return self._option_string_actions

    def parse(self, argv: list[str]) -> argparse.Namespace:
        args, extra = self.parse_known_args(self.normalize(argv))
        self.refuse_extra(extra)
        return args

    def normalize(self, argv: list[str]) -> list[str]:
        """Spells each flag as it is declared, and attaches a value that starts with one dash."""
        words: list[str] = []
        for index, word in enumerate(argv):
            if word == "--":
                return words + argv[index:]
            previous = self.flags.get(words[-1]) if words else None
            if previous and previous.nargs in (None, 1, "+") and re.match("-[^-]", word):
                words[-1] += f"={word}"
                if previous.nargs == "+" and re.match("[^-]", "".join(argv[index + 1 :])):
                    words.append(previous.option_strings[0])  # for the values that follow
            elif flag := _FLAG_NAME.match(word):
                name, rest = flag[0], word[flag.end() :]
                try:
                    if rest and rest[0] != "=":  # argparse would take "--port 1" for a value
                        raise ConfigError(f"{name}: flag and value must be separate arguments")
                    words.append(self.resolve(name, rest[1:] if rest else None) + rest)
                except ConfigError as error:
                    self.refuse_flag(str(error))
                    words.append("--refused")  # argparse passes over a flag that it does not know
            else:
                words.append(word)
        return words

    def resolve(self, name: str, value: str | None) -> str:
        """Returns the declared spelling of a flag. `value` is what followed an equals sign."""
        name = name.replace("_", "-")
        if name not in self.flags and name[:2] not in self.flags:  # as in -qint8
            raise ConfigError(self.describe_unknown(name))
        return name

    def refuse_flag(self, problem: str) -> None:
        """Exits with a usage error. `ServeParser` collects the problems instead."""
        self.error(problem)

    def describe_unknown(self, name: str) -> str:
        close = difflib.get_close_matches(name, self.flags, n=1, cutoff=0.8)
        advice = f"did you mean {close[0]}?" if close else f"`{self.prog} --help` lists them"
        return f"{name!r} is not a flag of this command; {advice}"

    def refuse_extra(self, words: list[str]) -> None:
        if words:
            shown = ["(hidden, in case one is a key)"] if "--api-key" in self.flags else words
            self.error(f"unexpected arguments: {' '.join(shown)}")


def dispatch(parser: Parser, commands: Mapping[str, Command], argv: list[str]) -> int:
    """Runs the command that the first argument names. Otherwise prints help and exits."""
    if argv and (command := commands.get(argv[0].replace("_", "-"))):
        return command(argv[1:]) or 0
    listing = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=argparse.ArgumentParser
    )
    for name, command in commands.items():
        listing.add_parser(name, help=command.__doc__)
    if argv:
        parser.parse(argv[:1])
    parser.print_help(sys.stderr)
    return 2


def checked(
    convert: Callable[[str], T], is_valid: Callable[[T], bool], expected: str
) -> Callable[[str], T]:
    """Makes a `type` for `add_argument` that refuses a value as not being `expected`."""

    def parse(text: str) -> T:
        with suppress(ValueError, OSError):
            if is_valid(value := convert(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")

    return parse


positive_int = checked(int, lambda number: number > 0, "a positive integer")
output_file = checked(Path, lambda path: not path.is_dir(), "a file")
