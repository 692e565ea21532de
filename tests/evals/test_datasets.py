import json

import pytest

from adapter_hub.errors import BadDataset
from adapter_hub.evals.datasets import read_dataset

PAIRS = [('Café, or "tea"?\nChoose.', "007"), ("2;3", "five")]
CSV = 'prompt,completion\n"Café, or ""tea""?\nChoose.",007\n2;3,five\n'


def turns(prompt, reply, role="role", content="content", names=("user", "assistant")):
    return [{role: name, content: text} for name, text in zip(names, (prompt, reply), strict=True)]


def lines(shape):
    return "".join(json.dumps(shape(*pair), ensure_ascii=False) + "\n" for pair in PAIRS)


PLAIN = lines(lambda p, r: {"prompt": p, "completion": r})
SAME = {
    "plain.jsonl": PLAIN,
    "messages.jsonl": lines(lambda p, r: {"messages": turns(p, r)}),
    "sharegpt.jsonl": lines(lambda p, r: {"conversations": turns(p, r, "from", "value", ("human", "gpt"))}),
    "alpaca.jsonl": lines(lambda p, r: {"instruction": p, "input": "", "output": r}),
    "trl.jsonl": lines(lambda p, r: {"prompt": turns(p, r)[:1], "completion": turns(p, r)[1:]}),
    "windows.jsonl": ("\n" + PLAIN.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "array.json": json.dumps([{"Prompt": p, "Completion": r} for p, r in PAIRS], indent=2),
    "wrapped.json": json.dumps({"data": [{"question": p, "answer": r} for p, r in PAIRS]}),
    "lines-called.json": PLAIN,
    "plain.csv": CSV,
    "spaced.csv": CSV.replace("prompt,", "prompt, ").replace(",007", ", 007").replace(",five", ', "five"'),
    "excel.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": 'Held-out rows;;\n\n PROMPT ;Completion;\n"Café, or ""tea""?\nChoose.";007;\n;;\n"2;3";five;\n',
    "conversations.csv": "Conversations\n\n" + CSV,
    "indexed.csv": ',prompt,completion\n0,"Café, or ""tea""?\nChoose.",007\n1,2;3,five\n',
    **{f"{name}.jsonl": PLAIN.encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32")},
    "marked-twice.csv": ("\ufeff" + CSV + "\x1a").encode("utf-8-sig"),
    "unicode.txt": 'prompt\tcompletion\n"Café, or ""tea""?\nChoose."\t007\n2;3\tfive'.encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_of_the_same_rows_reads_the_same(name):
    content = SAME[name]
    examples = read_dataset(content if isinstance(content, bytes) else content.encode(), name)
    assert [(e.messages, e.expected) for e in examples] == [([{"role": "user", "content": p}], r) for p, r in PAIRS]


def test_alpacas_input_follows_its_instruction_and_other_fields_are_kept():
    (example,) = read_dataset(b'{"system": "s", "instruction": "i", "input": "x", "output": 7, "id": 3}', "a.jsonl")
    assert [message["content"] for message in example.messages] == ["s", "i\n\nx"]
    assert (example.expected, example.extra) == ("7", {"id": 3})


def read_row(**row):
    return read_dataset(json.dumps(row).encode(), "a.jsonl")[0]


@pytest.mark.parametrize(("answer", "text"), [(3.5, "3.5"), (True, "true"), (False, "false"), (0, "0")])
def test_a_number_or_truth_value_is_an_answer_as_json_spells_it(answer, text):
    example = read_row(question="q", answer=answer)
    assert example.expected == text and not example.expects_json


@pytest.mark.parametrize("history", [[["a", "b"]], '[["a", "b"]]', turns("a", "b")])
def test_history_comes_between_the_system_prompt_and_the_prompt(history):
    example = read_row(system="s", history=history, instruction="c", output="d")
    assert [(m["role"][0], m["content"]) for m in example.messages] == [("s", "s"), ("u", "a"), ("a", "b"), ("u", "c")]


def test_a_title_called_conversations_is_told_from_a_column_called_so():
    cell = json.dumps(turns("a", "b")).replace('"', '""')
    for title in ("", "Conversations\n", "Messages,\nfrom March\n"):
        (example,) = read_dataset(f'{title}conversations\n"{cell}"\n'.encode(), "a.csv")
        assert example.expected == "b"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prompt": "So, why?"}\n{"messages": [{"role": "user", "content": "question"}]}'),
        ("a.csv", "Held out\n\nPrompt\nSo, why?\nquestion\n"),
        ("a.csv", '```csv\nprompt\n"So, why?"\nquestion\n```\n'),
        ("a.csv", "Question\nid;Prompt\n1;So, why?\n2;question\n"),
        ("a.csv", 'prompt,completion\n"So, why?",\nquestion\n'),
    ],
)
def test_a_row_may_be_a_prompt_alone(name, content):
    examples = read_dataset(content.encode(), name)
    assert [(e.messages[0]["content"], e.expected) for e in examples] == [("So, why?", None), ("question", None)]


def test_tool_calls_read_the_same_from_openai_and_sharegpt():
    function = {"name": "rain", "arguments": {"city": "Pune"}}
    called = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": function | {"arguments": '{"city":"Pune"}'}}],
    }
    openai = read_row(messages=[turns("a", "")[0], called, {"role": "tool", "content": "dry"}, called])
    said = [("human", "a"), ("function_call", json.dumps(function)), ("observation", "dry")]
    sharegpt = read_row(conversations=[{"from": who, "value": text} for who, text in [*said, said[1]]])
    assert openai == sharegpt and [call["function"] for call in openai.expected_tool_calls] == [function]
    assert [turn["role"] for turn in openai.messages] == ["user", "assistant", "tool"]


def chat_with(**more):
    return json.dumps({"messages": [{"role": "system", "content": "s"}, *turns("a", "b")]} | more)


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.csv", "prompt,completion,\nHello, who are you,I am a bot\n", "line 2: it has 3 cells under 2 headers"),
        ("a.csv", "prompt,,completion\nHello, you,Hi\n", "none for ' you'"),
        ("a.jsonl", chat_with(system="other"), "two different system prompts"),
        ("a.jsonl", chat_with(context="a passage"), "leave out its context"),
        ("a.jsonl", chat_with(images=["a.png"]), "its images field cannot be shown"),
        ("a.jsonl", chat_with(history=[["a"]]), "[prompt, reply] pairs"),
        ("a.jsonl", chat_with(tools=[{"type": "web_search"}]), "not a function with a name"),
        ("a.jsonl", '{"prompt": "p", "completion": NaN}', "NaN, not text"),
        ("a.jsonl", PLAIN + '\n{"prompt": "p"\n' + PLAIN, "line 4: it is not valid JSON"),
        ("a.jsonl", PLAIN + '{"completion": "a"}', "line 3: it has no prompt"),
        ("a.jsonl", '{"text": "A whole training text."}', "line 1: it has no prompt"),
        ("a.jsonl", chat_with(completion="another"), "at most one reply"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "no function's name"),
        ("a.jsonl", '{"prompt": "p", "completion": "a", "output": "b"}', "line 1: it has both completion and output"),
        ("a.jsonl", '{"prompt": "p", "completion": "a", "completion": "b"}', "two different values"),
        ("a.jsonl", '{"prompt": "p", "completion": {"a": 1}}', "not text"),
        ("a.jsonl", '{"prompt": "\\ud800", "completion": "a"}', "line 1"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "x"}]}', "'narrator'"),
        ("a.json", '[\n{"prompt": "p", "completion": "a"},\n7]', "line 3: it is not an object"),
        ("a.json", '[{"prompt": "p", "completion": "a"},', "cut short"),
        ("a.csv", CSV + "one, two,three\n", "line 5: it has 3 cells under 2 headers"),
        ("a.csv", CSV + '"open,cell\n', "line 5: its quoting is broken"),
        ("a.csv", "prompt,prompt,completion\n", "two columns called prompt"),
        ("a.csv", "instruction,input,output\n,1 2,3\n", "line 2: its instruction is empty"),
        ("a.csv", "x,y\n1,2\n", "no header row"),
        ("a.csv", CSV.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.jsonl", "\n\n", "no rows"),
    ],
)
def test_a_bad_row_is_reported_with_its_line_and_cause(name, content, problem):
    with pytest.raises(BadDataset) as refused:
        read_dataset(content if isinstance(content, bytes) else content.encode(), name)
    assert problem in refused.value.message
