"""Claude Code sessions: about 8.3 kB of log for each call."""

from collections.abc import Iterator
from random import Random

from harness.inputs.calls import DAY, DAYS, START, one_call, timestamp
from harness.inputs.text import Text
from harness.rates import CLAUDE
from harness.totals import Group, Totals, add

PROJECTS = [f"/home/dev/{a}-{b}" for a in ("shop", "billing", "search") for b in ("api", "web", "app", "ops")]
# Claude Code compacts a conversation before it reaches the long-context prices.
COMPACT_AT = 160_000


def project_folder(project: str) -> str:
    return project.replace("/", "-")


def generate(calls: int, totals: Totals) -> Iterator[tuple[str, str]]:
    """Yields each session's file name and text, and adds its calls to `totals`."""
    text = Text(Random(1))
    random = text.random
    latest: dict[str, list[str]] = {}
    while calls:
        session = Session(text, random.choice(PROJECTS), totals)
        # A resumed session starts with a copy of an earlier one.
        copied = latest.get(session.project, []) if random.random() < 0.03 else []
        length = min(calls, random.randint(5, 115))
        for _ in range(length):
            session.turn()
        calls -= length
        latest[session.project] = session.lines
        yield f"{project_folder(session.project)}/{session.id}.jsonl", "".join(copied + session.lines)


class Session:
    def __init__(self, text: Text, project: str, totals: Totals) -> None:
        self.text, self.random, self.project, self.totals = text, text.random, project, totals
        self.id = text.uuid()
        self.lines: list[str] = []
        self.parent = "null"
        # It ends before midnight, since the tools differ on which of a response's lines dates it.
        self.time = START + self.random.randrange(DAYS) * DAY + self.random.uniform(0, 20 * 3600)
        self.day = timestamp(self.time)[:10]
        self.models = self.random.choices(list(CLAUDE), [6, 3, 1], k=2)
        self.caches_for_an_hour = self.random.random() < 0.4
        self.context = 0
        self.prompt()

    def line(self, before_uuid: str, last: str = "") -> None:
        self.time += self.random.uniform(0.2, 12)
        own = f'"{self.text.uuid()}"'
        self.lines.append(
            f'{{"parentUuid":{self.parent},"isSidechain":false,"userType":"external","cwd":"{self.project}",'
            f'"sessionId":"{self.id}","version":"2.1.34","gitBranch":"main",{before_uuid},'
            f'"uuid":{own},"timestamp":"{timestamp(self.time)}"{last}}}\n'
        )
        self.parent = own

    def prompt(self) -> None:
        content = self.text.prose(self.random.randint(1, 8))
        self.line(f'"type":"user","message":{{"role":"user","content":"{content}"}}')

    def turn(self) -> None:
        """One response, a line for each block of it, and then what the user or the tool answers."""
        text, random = self.text, self.random
        blocks = []
        if random.random() < 0.45:
            thought = text.prose(random.randint(2, 16))
            blocks.append(f'{{"type":"thinking","thinking":"{thought}","signature":"{text.token(360)}"}}')
        tool_id = f"toolu_01{text.token(22)}" if random.random() < 0.88 else None
        if not tool_id or random.random() < 0.7:
            blocks.append(f'{{"type":"text","text":"{text.prose(random.randint(1, 8))}"}}')
        if tool_id:
            arguments = f'{{"command":"{text.code(random.randint(1, 10))}","description":"{text.prose(1)}"}}'
            blocks.append(f'{{"type":"tool_use","id":"{tool_id}","name":"Bash","input":{arguments}}}')
        self.response(blocks, "tool_use" if tool_id else "end_turn")
        if tool_id:
            self.tool_result(tool_id)
        else:
            self.prompt()

    def response(self, blocks: list[str], stop_reason: str) -> None:
        random = self.random
        model = self.models[random.random() < 0.15]
        read = self.context if self.context < COMPACT_AT else 0
        written = random.randint(100, 4000) if read else random.randint(12_000, 24_000)
        self.context = read + written
        write_5m, write_1h = (0, written) if self.caches_for_an_hour else (written, 0)
        uncached, output = random.randint(1, 12), random.randint(40, 1500)
        sums = one_call(model, uncached, read, write_5m, write_1h, output)
        add(self.totals, Group(self.project, model, self.day), sums)

        message_id, request_id = f"msg_01{self.text.token(22)}", f"req_011C{self.text.token(20)}"
        for number, block in enumerate(blocks, 1):
            stop, so_far = (f'"{stop_reason}"', output) if number == len(blocks) else ("null", number * 8)
            self.line(
                f'"message":{{"model":"{model}","id":"{message_id}","type":"message","role":"assistant",'
                f'"content":[{block}],"stop_reason":{stop},"stop_sequence":null,'
                f'"usage":{{"input_tokens":{uncached},"cache_creation_input_tokens":{written},'
                f'"cache_read_input_tokens":{read},"cache_creation":{{"ephemeral_5m_input_tokens":{write_5m},'
                f'"ephemeral_1h_input_tokens":{write_1h}}},"output_tokens":{so_far},'
                f'"service_tier":"standard"}}}},"requestId":"{request_id}","type":"assistant"'
            )

    def tool_result(self, tool_id: str) -> None:
        output = self.text.code(min(2500, 1 + int(self.random.lognormvariate(3.4, 1.3))))
        self.line(
            f'"type":"user","message":{{"role":"user","content":[{{"tool_use_id":"{tool_id}",'
            f'"type":"tool_result","content":"{output}","is_error":false}}]}}',
            f',"toolUseResult":{{"stdout":"{output}","stderr":"","interrupted":false,"isImage":false}}',
        )
