"""PEFT's `alpha_pattern` and `rank_pattern`: regular expressions, written by strangers.

Python cannot interrupt a match. So a pattern is refused if its text allows one match to take
long, and all matches of a file share a budget of time.
"""

import re
import time
from collections.abc import Sequence

MAX_PATTERN_LENGTH = 1000
MAX_WAYS = 1 << 17
MAX_GROUPS = 12
MAX_SECONDS = 1.0
_USUAL_LENGTH = 50

_PLAIN_NAME = re.compile(r"(\^?)((?:[\w.-]|\\\.)+)\$?")
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?:|\(\?<?[=!]|\(\?|\{[\d,]*\}|.", re.DOTALL)
_DIGITS = (r"\d", "[0-9]", "[1-9]")


class Clock:
    """The processor time that a file's patterns have used."""

    def __init__(self) -> None:
        self._used = 0.0

    def charge(self, since: float) -> None:
        self._used += time.thread_time() - since
        if self._used > MAX_SECONDS:
            raise ValueError(f"the patterns take more than {MAX_SECONDS:g} s to match")


class Patterns:
    """Finds the first pattern that matches a module path's end, from a dot. Raises ValueError."""

    def __init__(self, patterns: Sequence[str], clock: Clock) -> None:
        self._patterns, self._clock = patterns, clock
        # diffusers lists every module by name, so names are looked up, not tried one by one.
        self._names: dict[str, int] = {}
        self._expressions: list[tuple[int, re.Pattern[str]]] = []
        for index, pattern in enumerate(patterns):
            if plain := _PLAIN_NAME.fullmatch(pattern):
                self._names.setdefault(plain[1] + _spelling(plain[2].replace("\\", "")), index)
            else:
                start = time.thread_time()
                self._expressions.append((index, _compile(pattern)))
                clock.charge(start)

    def first_match(self, module: str) -> str | None:
        words = module.split(".")
        ends = [_spelling(".".join(words[n:])) for n in range(len(words))]
        none = len(self._patterns)
        first = min(self._names.get(end, none) for end in (f"^{ends[0]}", *ends))
        for index, expression in self._expressions:
            if index > first:
                break
            start = time.thread_time()
            if expression.match(module):
                first = index
            self._clock.charge(start)
        return None if first == none else self._patterns[first]


def _spelling(name: str) -> str:
    """A dot in a pattern matches any character; in module paths, that is a dot or an underscore."""
    return name.replace("_", ".")


def _compile(pattern: str) -> re.Pattern[str]:
    too_large = len(pattern) > MAX_PATTERN_LENGTH or pattern.count("(") > MAX_GROUPS
    if too_large or _ways(pattern) * max(len(pattern) / _USUAL_LENGTH, 1) > MAX_WAYS:
        raise ValueError(f"the pattern {pattern[:60]!r} could take too long to match")
    try:
        re.compile(pattern)  # on its own, its brackets must balance
        return re.compile(rf"(?:.*\.)?(?:{pattern})$")
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"the pattern {pattern[:60]!r} is not valid ({error})") from error


def _ways(pattern: str) -> float:
    """A rough bound on the ways that matching can try, through every repeat and alternative."""
    groups: list[tuple[float, float]] = []  # the enclosing groups' `finished` and `current`
    finished, current, last = 0.0, 1.0, ""
    for token in _TOKEN.findall(pattern):
        repeat = token in ("*", "+") or (token.startswith("{") and len(token) > 1)
        # Repeated groups backtrack exponentially; inline flags change what the text means.
        if (repeat and last == ")") or token == "(?":
            return float("inf")
        if token.startswith("("):
            groups.append((finished, current))
            finished, current = 0.0, 1.0
        elif token == ")" and groups:
            inner = finished + current
            finished, current = groups.pop()
            current *= inner
        elif token == "|":
            finished, current = finished + current, 1.0
        elif repeat:
            current *= 8 if last in _DIGITS else 32
        elif token == "?" and last not in ("*", "+"):
            current *= 2
        last = token
    return finished + current
