"""Seeded ids and filler text, already escaped for JSON so that a gigabyte is quick to make."""

import base64
import json
import uuid
from random import Random

WORDS = (
    "the a of to and in is that for with request account invoice total retry cache value error result "
    "customer order function returns should because when before after each file test usage model token "
    "assistant message server query update missing handler config parse timeout response number list"
)
FOREIGN = ["café", "größer", "naïve", "→", "—", "✓", "請求書", "ошибка", "🚀"]
CODE = [
    '    let {0} = self.{1}.get("{2}")?;',
    "    if ({0} && !{1}.{2}) {{ return null; }}",
    '\tlog.Printf("{0} %s: {1}\\n", {2})',
    "def {0}_{1}(self, {2}: int) -> str:",
    '  {{"type": "{0}", "{1}": ["{2}", 42]}},',
    "src/{0}/{1}.ts:118:    // TODO: {2}",
    "\x1b[32mPASS\x1b[0m tests/{0}_{1}.py::test_{2}",
    "    }}",
    "",
]
POOL = 20_000


class Text:
    def __init__(self, random: Random) -> None:
        self.random = random
        words = WORDS.split()

        def sentence() -> str:
            chosen = random.choices(words, k=random.randint(4, 12))
            if random.random() < 0.05:
                chosen[-1] = random.choice(FOREIGN)
            if random.random() < 0.1:
                chosen[1] = f'"{chosen[1]}"'
            return " ".join(chosen).capitalize() + random.choice([". ", ". ", ". ", ".\n\n"])

        def line() -> str:
            if random.random() < 0.15:
                return f"    // {sentence().strip()}\n"
            return random.choice(CODE).format(*random.choices(words, k=3)) + "\n"

        self._sentences = [json.dumps(sentence(), ensure_ascii=False)[1:-1] for _ in range(POOL)]
        self._lines = [json.dumps(line(), ensure_ascii=False)[1:-1] for _ in range(POOL)]

    def prose(self, sentences: int) -> str:
        return self._excerpt(self._sentences, sentences)

    def code(self, lines: int) -> str:
        return self._excerpt(self._lines, lines)

    def _excerpt(self, pool: list[str], count: int) -> str:
        start = self.random.randrange(POOL - count)
        return "".join(pool[start : start + count])

    def token(self, length: int) -> str:
        return base64.b64encode(self.random.randbytes(length), b"xZ")[:length].decode()

    def uuid(self) -> str:
        return str(uuid.UUID(int=self.random.getrandbits(128), version=4))
