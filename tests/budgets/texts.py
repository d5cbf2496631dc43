"""Five kinds of text for the budget tests. None is in the estimator's training data."""

import base64
import inspect
import random

import httpx._client

PROSE = """The harbour master kept two ledgers, one for the ships and one for the weather, and he \
trusted the second more. Ships could be late for any number of reasons, but a gale always arrived \
when the glass said it would. On winter evenings he read the old volumes by the stove. They told \
him that the channel had moved twice in a century, and that nobody had believed the pilots either \
time. His daughter, who repaired engines, thought the habit morbid. Still, she borrowed the books \
whenever a customer swore that the damage was new. In the spring the council voted to replace the \
ledgers with a machine. He agreed politely, learned to use it, and went on writing by hand."""
CHINESE = """港务长有两本账簿。一本记船只。另一本记天气。他更相信后面这一本。\
船可能因为各种原因晚到。大风却总是按时来临。冬天的晚上他坐在炉子旁边翻看旧的记录。\
航道在一百年里改变了两次。当时没有人相信领航员的话。他的女儿靠修理发动机为生。\
她觉得这个习惯很奇怪。到了春天议会决定用机器代替账簿。他客气地同意了却仍然继续手写。"""
KINDS = ("prose", "code", "digits", "base64", "chinese")


def generate_text(kind, size, seed=0):
    """Return about `size` bytes of text of `kind`, which is one of `KINDS`."""
    rng = random.Random(seed)
    if kind == "digits":
        return "".join(rng.choices("0123456789", k=size))
    if kind == "base64":
        return base64.b64encode(rng.randbytes(size)).decode()[:size]
    if kind == "code":
        source = inspect.getsource(httpx._client)
        start = rng.randrange(len(source))
        return (source * (2 + size // len(source)))[start : start + size]
    source, separator = (PROSE, ". ") if kind == "prose" else (CHINESE, "。")
    sentences = separator.join(rng.choices(source.rstrip(".。").split(separator), k=1 + size // 15))
    return sentences.encode()[:size].decode(errors="ignore")
