"""What the fields of a data set are called."""

import re

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question")
INPUTS = ("input", "context")
REPLIES = ("completion", "output", "response", "answer", "expected", "target")
TEXTS = ("text", "sentence")  # a classifier's rows
LABELS = ("label", "labels")
_SEPARATORS = re.compile(r"[\s_-]+")


def column_name(header: str) -> str:
    return _SEPARATORS.sub("_", header.strip().strip("\ufeff").strip().lower())
