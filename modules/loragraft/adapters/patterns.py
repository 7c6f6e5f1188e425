"""PEFT's `alpha_pattern` and `rank_pattern`: regular expressions that come with a downloaded file.

A regular expression can take years to fail, and Python's `re` cannot be interrupted. The `regex` package can, so it
does the matching. diffusers and transformers both need it, so every host has it.
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

MAX_PATTERN_LENGTH = 1000
MAX_SECONDS = 1.0

_PLAIN_NAME = re.compile(r"(\^?)((?:[\w.-]|\\\.)+)\$?")
# `regex` has no timeout for compiling, where it writes out every repeat: `((a{99}){99}){99}` would fill the memory.
# So these are refused: a repeated group, a count of 100 or more, and an inline flag, which could disguise either.
_UNBOUNDED = re.compile(r"\)[*+{]|\{\d{3}|\(\?[^:=!<]")


class MatchBudget:
    """The processor time that all the patterns of one file have used. Each of its PeftConfigs draws on it."""

    def __init__(self) -> None:
        self._used = 0.0

    @contextmanager
    def charged(self) -> Iterator[None]:
        """Raises ValueError once MAX_SECONDS are spent."""
        start = time.thread_time()
        yield
        self._used += time.thread_time() - start
        if self._used > MAX_SECONDS:
            raise ValueError(f"the patterns take more than {MAX_SECONDS:g} s to match")


class ModulePatterns:
    """The keys of one pattern table, in which a PeftConfig looks modules up. Raises ValueError for a bad pattern.

    As in PEFT, the first pattern wins that matches the end of a module's path, from a dot.
    """

    def __init__(self, patterns: Sequence[str], budget: MatchBudget) -> None:
        self._patterns, self._budget = patterns, budget
        # diffusers lists every module by name, so names are looked up, not tried one by one.
        self._names: dict[str, int] = {}
        self._expressions: list[tuple[int, Any]] = []
        for index, pattern in enumerate(patterns):
            if plain := _PLAIN_NAME.fullmatch(pattern):
                self._names.setdefault(plain[1] + _spelling(plain[2].replace("\\", "")), index)
            else:
                with budget.charged():
                    self._expressions.append((index, _compile(pattern)))

    def first_match(self, module: str) -> str | None:
        words = module.split(".")
        ends = [_spelling(".".join(words[n:])) for n in range(len(words))]
        none = len(self._patterns)
        first = min(self._names.get(end, none) for end in (f"^{ends[0]}", *ends))
        for index, expression in self._expressions:
            if index > first:
                break
            try:
                with self._budget.charged():
                    # Keep the GIL: waiting to get it back would count towards the timeout.
                    if expression.match(module, timeout=MAX_SECONDS, concurrent=False):
                        first = index
            except TimeoutError as error:
                raise ValueError(f"the pattern {self._patterns[index][:60]!r} takes too long to match") from error
        return None if first == none else self._patterns[first]


def _spelling(name: str) -> str:
    """A dot in a pattern matches any character; in module paths, that is a dot or an underscore."""
    return name.replace("_", ".")


def _compile(pattern: str) -> Any:
    import regex  # type: ignore[import-untyped]  # few files need it

    if len(pattern) > MAX_PATTERN_LENGTH or _UNBOUNDED.search(pattern):
        raise ValueError(f"the pattern {pattern[:60]!r} could take too long to match")
    try:
        re.compile(pattern)  # PEFT's syntax is `re`'s, and the brackets must balance on their own
        return regex.compile(rf"(?:.*\.)?(?:{pattern})$", regex.VERSION0)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"the pattern {pattern[:60]!r} is not valid ({error})") from error
