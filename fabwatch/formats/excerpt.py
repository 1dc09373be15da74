"""A tool's output, among the prompts and log lines that were saved with it."""

import re

_JSON_START = re.compile(r"^[ \t]*+(\{|\[\s*+\{)", re.MULTILINE)
_PROMPT = re.compile(
    r"^(?:\(\S+\) )?(?:\[[\w.-]+@[^\]\n]*\]|[\w.-]+@[\w.-]+:\S*|)[#$](?: .*)?$", re.MULTILINE
)


def document(text: str, opens: str, closes: str) -> str:
    """Cut out the text from the first `opens` line to the last `closes`, keeping line numbers."""
    first = re.search(rf"^[ \t]*({opens})", text, re.MULTILINE)
    start = first.start(1) if first else 0
    lasts = re.finditer(
        rf"{re.escape(closes)}(?=[ \t]*$|\[?\w{{1,32}}@)", text[start:], re.MULTILINE
    )
    end = start + max((each.end() for each in lasts), default=len(text))
    return "\n" * text.count("\n", 0, start) + text[start:end]


def json_opener(text: str) -> str:
    """Return the `{` or `[` of the first line that starts an object or a list of them, or ""."""
    first = _JSON_START.search(text)
    return first[1][0] if first else ""


def json_in(text: str) -> str:
    if json_opener(text) == "[":
        return document(text, r"\[\s*\{", "]")
    return document(text, r"\{", "}")


def without_prompts(text: str) -> str:
    """Blank out shell prompts, keeping line numbers."""
    return _PROMPT.sub("", text)
