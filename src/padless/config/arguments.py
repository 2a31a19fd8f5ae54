"""A command line's faults as errors that the user can mend."""

import argparse
from typing import Any, NoReturn

from padless.errors import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.allow_abbrev = False

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")
