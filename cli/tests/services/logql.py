"""The part of LogQL that the fake Loki evaluates. Anything else is a parse error.

Selectors; line and label filters; `logfmt`, `json`, `line_format` with fields only, and `drop`;
`count_over_time` and `rate`, alone or under `sum` with an optional `by`.
"""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

Labels = dict[str, str]
TOKEN = re.compile(r'\s+|#.*|("(?:[^"\\\n]|\\.)*"|`[^`]*`|\|=|\|~|!=|!~|=~|\w+|\S)')
UNITS = {"ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9, "d": 86400 * 10**9}


class ParseError(Exception):
    pass


@dataclass(frozen=True)
class Entry:
    time: int
    line: str
    stream: Labels
    metadata: Labels
    parsed: Labels = field(default_factory=dict)

    @property
    def labels(self) -> Labels:
        return self.stream | self.metadata | self.parsed


Stage = Callable[[Entry], Entry | None]


def nanoseconds(length: str) -> int:
    if not (match := re.fullmatch(r"(\d+)(ms|s|m|h|d)", length)):
        raise ParseError(f"{length} is no duration")
    return int(match[1]) * UNITS[match[2]]


def extracting(fields: Callable[[str], Labels]) -> Stage:
    def stage(entry: Entry) -> Entry:
        found = fields(entry.line).items()
        return replace(entry, parsed={k + "_extracted" * (k in entry.stream): value for k, value in found})

    return stage


def json_fields(line: str) -> Labels:
    try:
        return {name: str(value) for name, value in json.loads(line).items()}
    except (ValueError, AttributeError):
        return {"__error__": "JSONParserErr"}


class Query:
    def __init__(self, text: str) -> None:
        self.tokens = [token for token in TOKEN.findall(text) if token][::-1]
        self.stages: list[Stage] = []
        # For a metric query.
        self.function: str | None = None
        self.by: list[str] | None = None
        self.range = 0
        self.expression()
        if self.tokens:
            raise ParseError(f"unexpected {self.tokens[-1]}")

    def take(self, *choices: str) -> str | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in choices else None

    def expect(self, *choices: str) -> str:
        if not self.tokens or (choices and self.tokens[-1] not in choices):
            raise ParseError(f"unexpected {self.tokens[-1] if self.tokens else '$end'}")
        return self.tokens.pop()

    def string(self) -> str:
        token = self.expect()
        if token[0] not in '"`' or len(token) < 2:
            raise ParseError(f"unexpected {token}, expecting STRING")
        return token[1:-1] if token[0] == "`" else json.loads(token)

    def listed(self, item: Callable[[], object]) -> list:
        items = [item()]
        while self.take(","):
            items.append(item())
        return items

    def expression(self) -> None:
        if self.take("sum"):
            self.by = []
            if self.take("by"):
                self.expect("(")
                self.by = self.listed(self.expect)
                self.expect(")")
        if self.take("("):
            self.expression()
            self.expect(")")
        elif function := self.take("count_over_time", "rate"):
            self.function = function
            self.expect("(")
            self.pipeline()
            self.expect("[")
            self.range = nanoseconds(self.expect())
            self.expect("]")
            self.expect(")")
        else:
            self.pipeline()

    def matcher(self, name: str) -> Callable[[Labels], bool]:
        operator, text = self.expect("=", "!=", "=~", "!~"), self.string()
        pattern = re.compile(text if "~" in operator else re.escape(text))
        return lambda labels: bool(pattern.fullmatch(labels.get(name, ""))) != operator.startswith("!")

    def pipeline(self) -> None:
        self.expect("{")
        matchers = self.listed(lambda: self.matcher(self.expect()))
        self.expect("}")
        if all(matches({}) for matches in matchers):
            raise ParseError("queries require at least one regexp or equality matcher that is not empty")
        self.stages.append(lambda entry: entry if all(test(entry.stream) for test in matchers) else None)
        while operator := self.take("|=", "!=", "|~", "!~", "|"):
            self.stages.append(self.stage(self.expect()) if operator == "|" else self.line_filter(operator))

    def line_filter(self, operator: str) -> Stage:
        pattern = re.compile(self.string() if "~" in operator else re.escape(self.string()))
        return lambda entry: entry if bool(pattern.search(entry.line)) != operator.startswith("!") else None

    def dropped(self) -> Callable[[str, Labels], bool]:
        """As in Loki, `!= "x"` after a name is that name's condition, and no line filter."""
        name = self.expect()
        matches = self.matcher(name) if self.tokens[-1:] in (["="], ["!="], ["=~"], ["!~"]) else None
        return lambda label, labels: label == name and (matches is None or matches(labels))

    def stage(self, name: str) -> Stage:
        if name == "logfmt":
            return extracting(lambda line: dict(re.findall(r"(\w+)=(\S+)", line)))
        if name == "json":
            return extracting(json_fields)
        if name == "line_format":
            template, slot = self.string(), re.compile(r"{{\s*\.(\w+)\s*}}")
            return lambda entry: replace(entry, line=slot.sub(lambda m: entry.labels.get(m[1], ""), template))
        if name == "drop":
            tests = self.listed(self.dropped)

            def kept(labels: Labels) -> Labels:
                return {k: value for k, value in labels.items() if not any(test(k, labels) for test in tests)}

            return lambda e: Entry(e.time, e.line, kept(e.stream), kept(e.metadata), kept(e.parsed))
        matches = self.matcher(name)
        return lambda entry: entry if matches(entry.labels) else None

    def filter(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            if all(entry := stage(entry) for stage in self.stages):
                yield entry

    def matrix(self, entries: Iterable[Entry], steps: range) -> list[dict[str, object]]:
        """`entries` are in order of time. A range includes its end and not its start."""
        series: dict[tuple[tuple[str, str], ...], list[int]] = defaultdict(list)
        for entry in self.filter(entries):
            labels = (pair for pair in entry.labels.items() if self.by is None or pair[0] in self.by)
            series[tuple(sorted(labels))].append(entry.time)
        divisor = self.range / 10**9 if self.function == "rate" else 1
        result: list[dict[str, object]] = []
        for labels, times in sorted(series.items()):
            counts = ((at, bisect_right(times, at) - bisect_right(times, at - self.range)) for at in steps)
            if values := [[at / 10**9, f"{count / divisor:.15g}"] for at, count in counts if count]:
                result.append({"metric": dict(labels), "values": values})
        return result
