"""Reads one subcommand's words as vLLM would, and lists all their faults together."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from eyrie.cluster.setting_names import field_name, suggest_spelling

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(\.[^=\s]+)?(?:=(.*))?", re.DOTALL)


class CommandParser(argparse.ArgumentParser):
    """Flags may have underscores. A dotted flag's value is stored under a dotted name.

    No fault shows a value, which may be a key, or the usage, which is long.
    """

    faults: list[str]  # of the words being read; an action may add to them
    # For a command that takes settings: the faults in the values that were understood.
    find_faults: Callable[[dict[str, Any]], list[str]] | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words, dotted, self.faults = self._sort_words(args)
        options, strays = super().parse_known_args(words, namespace)
        vars(options).update(dotted)
        self.faults += self._describe_strays(words, strays)
        if self.faults:
            self.faults += self.find_faults(vars(options)) if self.find_faults else []
            self._refuse()
        return options, []

    def error(self, message: str) -> NoReturn:
        """A required flag may be missing only because it was misspelt."""
        if not self.faults:
            super().error(message)
        self.faults.append(message)
        self._refuse()

    def _refuse(self) -> NoReturn:
        self.exit(2, "".join(f"eyrie: error: {fault}\n" for fault in dict.fromkeys(self.faults)))

    def _sort_words(self, args: Sequence[str]) -> tuple[list[str], dict[str, str], list[str]]:
        """The words that argparse can read, the dotted flags' values, and the faults."""
        words, dotted, faults, rest = [], {}, [], list(args)
        while rest and rest[0] != "--":
            if not (match := _FLAG.fullmatch(word := rest.pop(0))):
                words.append(word)
                continue
            flag, path, value = match[1].replace("_", "-"), match[2], match[3]
            action = self._option_string_actions.get(flag)
            has_next = value is None and bool(rest) and not self._is_flag(rest[0])
            if action is None and flag[:2] in self._option_string_actions:
                words.append(word)  # a letter with its value attached
            elif action is None or (path and not self.find_faults):
                faults.append(self._describe_unknown(match[1] + (path or "")))
                del rest[:has_next]
            elif action.nargs == 0 and (path or value is not None):
                faults.append(f"{flag} takes no value")
            elif action.nargs != 0 and value is None and not has_next:
                faults.append(f"{flag}{path or ''} needs a value")
            elif path:
                dotted[field_name(action.dest + path)] = rest.pop(0) if has_next else value
            elif action.nargs is None and has_next:
                words.append(f"{flag}={rest.pop(0)}")
            else:
                words.append(flag if value is None else f"{flag}={value}")
        return words + rest, dotted, faults

    def _is_flag(self, word: str) -> bool:
        """A value, such as a key, may begin with one hyphen."""
        match = _FLAG.fullmatch(word)
        return match is not None and (word[:2] == "--" or match[1] in self._option_string_actions)

    def _describe_unknown(self, flag: str) -> str:
        names = (known[2:] for known in self._option_string_actions if known.startswith("--"))
        hint = suggest_spelling(flag.lstrip("-").partition(".")[0], names).replace(" '", " '--")
        return f"{flag} is not a flag of `{self.prog}`{hint}"

    def _describe_strays(self, words: list[str], strays: list[str]) -> Iterator[str]:
        place, places = "before the first flag", {}
        for word in words:
            places[word] = place
            if match := _FLAG.fullmatch(word):
                place = f"after {match[1]}"
        for stray in strays:
            yield f"there is a word too many {places.get(stray, place)}; quote a value with spaces"
