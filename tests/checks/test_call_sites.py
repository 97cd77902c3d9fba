"""In each case, `probe(expected)` asserts whether its own call site is inside a loop."""

import textwrap
from contextlib import nullcontext

import pytest

from sagas.call_sites import is_in_loop

CASES = {
    "no loop": "probe(False)",
    "for": "probe(False)\nfor _ in [1]:\n    probe(True)\nprobe(False)",
    "the iterable of a for": "for _ in [probe(False)]:\n    pass",
    "for with else": "for _ in [1]:\n    pass\nelse:\n    probe(False)",
    "before break": "for _ in [1]:\n    probe(False)\n    break",
    "before a conditional break": "for n in [1]:\n    probe(True)\n    if n:\n        break",
    "before continue": "for n in [1]:\n    if n:\n        probe(True)\n        continue\n    return",
    "before return": "for n in [1]:\n    if n:\n        probe(False)\n        return",
    "while": "n = 1\nwhile n:\n    n = probe(True)\nprobe(False)",
    "the condition of a while": "while probe(True):\n    pass",
    "while True": "while True:\n    if not probe(True):\n        break\nprobe(False)",
    "nested loops": "for _ in [1]:\n    for _ in [1]:\n        probe(True)\n        break",
    "comprehensions": "[probe(True) for _ in [1]]\n{probe(True): 1 for _ in [1]}\nprobe(False)",
    "a generator expression": "list(probe(True) for _ in [1])",
    "async for": "async def items():\n    yield 1\nasync for _ in items():\n    probe(True)\nprobe(False)",
    "a helper in a loop": "def helper():\n    probe(True)\nfor _ in [1]:\n    helper()",
    "await": "async def helper():\n    probe(False)\nawait helper()\nprobe(False)",
    "await in a loop": "async def helper():\n    probe(True)\nfor _ in [1]:\n    await helper()",
    "try and except": "try:\n    probe(False)\n    1 / 0\nexcept Exception:\n    probe(False)\nprobe(False)",
    "try and else": "try:\n    pass\nexcept Exception:\n    pass\nelse:\n    probe(False)",
    "try and finally": "try:\n    probe(False)\nfinally:\n    probe(False)\nprobe(False)",
    "except*": "try:\n    1 / 0\nexcept* Exception:\n    probe(False)\nprobe(False)",
    "with": "with nullcontext():\n    probe(False)\nprobe(False)",
    "async with": "async with nullcontext():\n    probe(False)\nprobe(False)",
    "a retry loop": "while True:\n    try:\n        probe(True)\n        return\n    except Exception:\n        pass",
    "except in a loop": "for _ in [1]:\n    try:\n        1 / 0\n    except Exception:\n        probe(True)",
    "finally in a loop": "for _ in [1]:\n    try:\n        pass\n    finally:\n        probe(True)",
    "a loop in a try": "try:\n    for _ in [1]:\n        probe(True)\nfinally:\n    probe(False)",
    "long jumps": "for _ in [1]:\n    probe(True)\n" + "    len([])\n" * 200 + "probe(False)",
}


@pytest.mark.parametrize("source", CASES.values(), ids=CASES)
def test_loop_detection(source):
    results = []

    def probe(expected):
        results.append((is_in_loop(body.__code__), expected))

    namespace = {"__name__": "case", "probe": probe, "nullcontext": nullcontext}
    exec(f"async def body():\n{textwrap.indent(source, '    ')}", namespace)
    body = namespace["body"]

    with pytest.raises(StopIteration):
        body().send(None)

    assert len(results) == source.count("probe(")
    assert [actual for actual, _ in results] == [expected for _, expected in results]
