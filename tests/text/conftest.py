"""Prompt formats with no model or hub, over a tokenizer whose markers are special tokens, as real ones are."""

import functools
import re

import pytest

from adapter_hub.core.models import ModelSettings
from adapter_hub.text.formats import Formats
from adapter_hub.text.templates import Renderer
from tests.support import tiny
from tests.support.chats import TEMPLATES

_MARKER = re.compile(r"""<[|｜][\w▁"]+[|｜]?>|<\w+\|>|</?arg_\w+>|<end_of_\w+>|</s>""")


@pytest.fixture(scope="session")
def tokenizer():
    made = tiny.make_tokenizer()
    markers = {marker for name in TEMPLATES for marker in _MARKER.findall(tiny.template(name))}
    made.add_special_tokens({"bos_token": "<bos>", "additional_special_tokens": sorted(markers | {"[TOOL_CALLS]"})})
    return made


@pytest.fixture(scope="session")
def format_of(tokenizer, tmp_path_factory):
    """From a template's text and an adapter's other files."""
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    formats = Formats(str(folder), (), {}, renderer := Renderer())

    @functools.cache
    def load(template, **files):
        files = {"chat_template.jinja": template} | files
        return formats.load(files, lambda name: files[name].encode(), ModelSettings()).format

    yield load
    renderer.close()
