"""Undoing what terminals, chat tools and web pages do to the text that people paste."""

import html
import re

# Characters that are put in place of the plain ones. Each keeps its column.
_LOOKALIKES = str.maketrans("\ufeff\u200b\u00a0\u202f\u3000−–“”‘’∘（），：", "     --\"\"''o(),:")
# Colours and grep's "erase line", also as they look once a log has escaped them.
_ESCAPE_SEQUENCE = re.compile(r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|\^\[|␛|\ufffd)\[[0-9;]{0,40}[mK]")
_ENTITY = re.compile(r"&(?:lt|gt|quot|amp|nbsp|apos|#\d{2,3}|#x[0-9a-fA-F]{2});")
_BACKSLASHED = re.compile(r"\\(r\\n|n|t|[\"'_<>\[\]()*])")
_UNESCAPED = {"r\\n": "\n", "n": "\n", "t": "\t"}


def plain(text: str) -> str:
    """The text without colours, and with each lookalike replaced by the character that it stands for."""
    return _ESCAPE_SEQUENCE.sub("", text).translate(_LOOKALIKES)


def unescaped(text: str) -> str:
    """`plain`, for a text that may also have gone through JSON, HTML or Markdown. Lines end in a newline alone."""
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text.replace("\r\n", "\n").replace("\r", "\n"))
    return _BACKSLASHED.sub(lambda pair: _UNESCAPED.get(pair[1], pair[1]), plain(text))
