"""Wrapped OpenAI chat completions, as a gateway would log them: about 0.9 kB for each call."""

from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from random import Random

from harness.inputs.calls import DAY, DAYS, START, one_call, timestamp
from harness.inputs.text import Text
from harness.rates import OPENAI
from harness.totals import Group, Totals, add

ACCOUNTS = [f"account-{number:03}" for number in range(200)]
ACCOUNT_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(ACCOUNTS) + 1)))
MODELS = list(OPENAI)
MODEL_WEIGHTS = list(accumulate([8, 4, 4, 2, 2]))
CALLS_PER_FILE = 500
# One line in this many repeats an earlier one, often from another file.
REPEAT_EVERY = 50


def generate(calls: int, totals: Totals) -> Iterator[tuple[str, str]]:
    """Yields each file's name and text, and adds its calls to `totals`."""
    text = Text(Random(2))
    recent: deque[str] = deque(maxlen=5000)
    for first in range(0, calls, CALLS_PER_FILE):
        lines = []
        for number in range(first, min(calls, first + CALLS_PER_FILE)):
            lines.append(call(text, START + number * DAYS * DAY / calls, totals))
            recent.append(lines[-1])
            if (number + 1) % (REPEAT_EVERY - 1) == 0:
                lines.append(text.random.choice(recent))
        day = timestamp(START + first * DAYS * DAY / calls)[:10]
        yield f"{day}/{first // CALLS_PER_FILE:05}.jsonl", "".join(lines)


def call(text: Text, seconds: float, totals: Totals) -> str:
    random = text.random
    [account] = random.choices(ACCOUNTS, cum_weights=ACCOUNT_WEIGHTS)
    [model] = random.choices(MODELS, cum_weights=MODEL_WEIGHTS)
    prompt = min(100_000, 20 + int(random.lognormvariate(7.3, 1.1)))
    cached = prompt * 3 // 4 // 128 * 128 if prompt > 1400 and random.random() < 0.6 else 0
    reasoning = 64 * random.randrange(16) if model.startswith("gpt-5") else 0
    output = reasoning + random.randint(5, 600)
    time = timestamp(seconds)
    add(totals, Group(account, model, time[:10]), one_call(model, prompt - cached, cached, 0, 0, output))
    return (
        f'{{"event_time":"{time}","account":"{account}","provider":"openai",'
        f'"response":{{"id":"chatcmpl-{text.token(29)}","object":"chat.completion","created":{int(seconds)},'
        f'"model":"{model}","choices":[{{"index":0,"message":{{"role":"assistant",'
        f'"content":"{text.prose(random.randint(1, 7))}","refusal":null,"annotations":[]}},'
        f'"logprobs":null,"finish_reason":"stop"}}],'
        f'"usage":{{"prompt_tokens":{prompt},"completion_tokens":{output},"total_tokens":{prompt + output},'
        f'"prompt_tokens_details":{{"cached_tokens":{cached},"audio_tokens":0}},'
        f'"completion_tokens_details":{{"reasoning_tokens":{reasoning},"audio_tokens":0,'
        f'"accepted_prediction_tokens":0,"rejected_prediction_tokens":0}}}},'
        f'"service_tier":"default","system_fingerprint":"fp_51db84afab"}}}}\n'
    )
