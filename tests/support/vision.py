"""Tiny random vision-language models with their real processors and templates, and PEFT's values for them."""

import base64
import io
import warnings

import numpy as np
import PIL.Image
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from tests.support import tiny

_TOWER = {"hidden_size": 64, "intermediate_size": 64, "patch_size": 4, "initializer_range": 0.1}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 24}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]}
_QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
# A small theta, so that a position that is wrong along any axis shows.
_MROPE = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}


def _tokenizer(named, *others):
    own = tiny.make_tokenizer().backend_tokenizer
    own.add_special_tokens([*named.values(), *others])
    extra = {f"{name}_token": token for name, token in named.items()}
    ends = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "bos_token": "<|python_tag|>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=own, extra_special_tokens=extra, **ends)


def _text(architecture, **more):
    sizes = tiny._SIZES | tiny.ARCHITECTURES[architecture] | more
    return {name: value for name, value in sizes.items() if name != "model_type"}


def _qwen(text, tower, processor, template):
    tokenizer = _tokenizer(_QWEN_TOKENS)
    images = hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    config = {"text_config": _text(text, rope_parameters=dict(_MROPE)), "vision_config": tower, **ids}
    if text == "qwen3":
        config["text_config"]["head_dim"] = 16
    return config, processor(images, tokenizer, hf.Qwen2VLVideoProcessor(), tiny.template(template))


def _gemma3():
    named = {"image": "<image_soft_token>", "boi": "<start_of_image>", "eoi": "<end_of_image>"}
    tokenizer = _tokenizer(named, "<start_of_turn>", "<end_of_turn>")
    images = hf.Gemma3ImageProcessor(size={"height": 24, "width": 24})
    config = {"text_config": _text("gemma3"), "vision_config": _SIGLIP | {"vision_use_head": False}}
    config |= {"mm_tokens_per_image": 36, "image_token_index": tokenizer.image_token_id}
    return config, hf.Gemma3Processor(images, tokenizer, tiny.template("gemma3"), image_seq_length=36)


def _gemma4(**more):
    named = {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>"}
    named |= {"audio": "<|audio|>", "boa": "<|audio>", "eoa": "<audio|>"}
    tokenizer = _tokenizer(named, "<|video|>", "<|turn>", "<turn|>")
    tower = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256}
    config = {"text_config": _text("gemma4", pad_token_id=0, **more), "vision_config": tower}
    config |= {"image_token_id": tokenizer.image_token_id}
    return config, hf.Gemma4Processor(
        feature_extractor=hf.Gemma4AudioFeatureExtractor(),
        image_processor=hf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
        tokenizer=tokenizer,
        video_processor=hf.Gemma4VideoProcessor(),
        chat_template=tiny.template("gemma4"),
    )


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer({"image": "<image>"}, "<fake_token_around_image>", "<global-img>", *tiles)
    images = hf.Idefics3ImageProcessor(size={"longest_edge": 48}, max_image_size={"longest_edge": 24})
    config = {"text_config": _text("llama"), "vision_config": _SIGLIP, "pad_token_id": None}
    config |= {"image_token_id": tokenizer.image_token_id}
    return config, hf.Idefics3Processor(images, tokenizer, 9, tiny.template("smolvlm"))


_WINDOWS = {"window_size": 16, "fullatt_block_indexes": [1]}
PARTS = {
    "qwen2_vl": lambda: _qwen("qwen2", _QWEN_TOWER | {"embed_dim": 64}, hf.Qwen2VLProcessor, "qwen2_5_vl"),
    "qwen2_5_vl": lambda: _qwen("qwen2", _QWEN_TOWER | _WINDOWS, hf.Qwen2_5_VLProcessor, "qwen2_5_vl"),
    "qwen3_vl": lambda: _qwen("qwen3", _QWEN3_TOWER, hf.Qwen3VLProcessor, "qwen3_vl"),
    "qwen3_5": lambda: _qwen("qwen3_5", _QWEN3_TOWER, hf.Qwen3VLProcessor, "qwen3_5_nothink"),
    "qwen3_5_moe": lambda: _qwen("qwen3_5_moe", _QWEN3_TOWER, hf.Qwen3VLProcessor, "qwen3_5_nothink"),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4-large": lambda: _gemma4(
        use_bidirectional_attention="vision", hidden_size_per_layer_input=0, num_kv_shared_layers=0
    ),
    "idefics3": _idefics3,
}


def make_base(folder, family):
    torch.manual_seed(0)
    config, processor = PARTS[family]()
    model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.for_model(family.partition("-")[0], **config))
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():  # Gemma 3's projector starts at zero
            parameter.data += torch.randn_like(parameter) * 0.2
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def reference(base, adapter=None):
    return tiny.with_adapter(hf.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32), adapter)


def make_adapter(base, folder, seed, tower=True, language=True, strength=0.05, **options):
    model = reference(base)
    torch.manual_seed(seed)
    decoder = set(model.get_decoder().modules())
    paths = [
        path
        for path, module in model.named_modules()
        if type(module) is torch.nn.Linear and path != "lm_head" and (language if module in decoder else tower)
    ]
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules="|".join(paths), **options))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) * strength
        adapted.save_pretrained(folder)
    return folder


def picture(seed, width=40, height=24, mode="RGB", kind="PNG", **options):
    """Noise, as a data URL."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    image = PIL.Image.fromarray(pixels)
    return data_url(image.convert(mode), kind, **options)


def data_url(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def asking(*parts, role="user"):
    """A message in OpenAI's form. A part that is a data URL is an image."""
    content = [
        {"type": "image_url", "image_url": {"url": part}} if part[:5] == "data:" else {"type": "text", "text": part}
        for part in parts
    ]
    return {"role": role, "content": content}


def own_inputs(processor, messages):
    """What transformers makes of OpenAI's messages."""

    def loaded(part):
        if part["type"] != "image_url":
            return part
        return {"type": "image", "image": hf.image_utils.load_image(part["image_url"]["url"])}

    turns = [m | {"content": [*map(loaded, m["content"])]} if isinstance(m["content"], list) else m for m in messages]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(processor.apply_chat_template(turns, **options))


@torch.no_grad()
def reply_logprobs(model, inputs, reply):
    """Of each token of `reply`, in one uncached forward."""
    ids = torch.tensor([reply])
    longer = {name: torch.cat([inputs[name], ids * 0], 1) for name in inputs if name.endswith("token_type_ids")}
    longer |= {"input_ids": torch.cat([inputs["input_ids"], ids], 1), "attention_mask": None}
    logits = model(**inputs | longer, use_cache=False).logits[0, -len(reply) - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids.T)[:, 0].tolist()
