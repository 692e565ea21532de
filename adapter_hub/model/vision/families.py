"""Which bases take images.

Families differ in ways that no start-up check could afford to find, such as which rows see each
other. So each is listed here only once a test has compared it with PEFT.
"""

FAMILIES = (
    "gemma3",
    "gemma4",
    "idefics3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "qwen3_5_moe",
)
