"""The sampling fields that the completion dialects share."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from adapter_hub.api.http.bodies import Neutral
from adapter_hub.core.models import SamplingOptions
from adapter_hub.errors import BadRequest
from adapter_hub.hub.requests import RawPrompt, Request
from adapter_hub.text.chat import Chat

Limit = Annotated[int, Meta(ge=-1)]  # llama-server's clients send -1 for "no limit"
Alternatives = Annotated[int, Meta(ge=0)]
Bias = Annotated[float, Meta(ge=-1e6, le=1e6)]
ANY = (...,)

UNSUPPORTED: Neutral = {
    **dict.fromkeys(("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"), ANY),
    **dict.fromkeys(("prompt_cache_retention", "prediction", "id_slot", "timings_per_token", "n_keep"), ANY),
    **dict.fromkeys(("best_of", "typical_p", "tfs_z", "length_penalty", "num_beams", "dynatemp_exponent"), (1,)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "min_keep"), (0,)),
    **dict.fromkeys(("min_tokens", "no_repeat_ngram_size", "n_indent", "t_max_predict_ms"), (0,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("continue_final_message", "echo"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("grammar", "suffix", "chat_template", "guided_regex", "guided_grammar"), ("",)),
    **dict.fromkeys(("lora", "samplers", "stop_token_ids", "bad_words", "allowed_token_ids", "documents"), ([],)),
    **dict.fromkeys(("guided_choice", "functions", "image_data", "multimodal_data"), ([],)),
    **dict.fromkeys(("guided_json", "json_schema", "structured_outputs", "function_call", "audio"), ()),
    **dict.fromkeys(("web_search_options", "truncate_prompt_tokens", "prompt_logprobs", "add_special_tokens"), ()),
    **dict.fromkeys(("max_new_tokens", "do_sample", "enable_thinking", "reasoning"), ()),
    "top_n_sigma": (-1,),
    "repeat_last_n": (-1,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "response_format": ({"type": "text"},),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class CompletionFields(SamplingOptions, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    n: Annotated[int, Meta(ge=1)] = 1
    seed: int | None = None
    stop: str | list[str] | None = None
    logit_bias: dict[str, Bias] | list[tuple[int, Bias | bool]] = {}
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False
    cache_prompt: bool = True

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _biases(self) -> dict[int, float]:
        pairs = self.logit_bias.items() if isinstance(self.logit_bias, dict) else self.logit_bias
        try:
            return {int(token): -1e6 if bias is False else float(bias) for token, bias in pairs}
        except ValueError:
            raise BadRequest(
                "logit_bias takes token ids as its keys. POST /tokenize gives them.", "logit_bias"
            ) from None

    def request(self, prompt: Chat | RawPrompt, limit: int | None = None, **more: Any) -> Request:
        limit = next((value for value in (limit, self.max_tokens, self.n_predict) if value is not None), -1)
        penalty: dict[str, Any] = {"repetition_penalty": self.repeat_penalty} if self.repeat_penalty else {}
        return Request(
            prompt,
            SamplingOptions(**penalty | self.chosen()),
            max_tokens=None if limit < 0 else limit,
            n=self.n,
            seed=None if self.seed == -1 else self.seed,  # llama-server's "any"
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            logit_bias=self._biases(),
            ignore_eos=self.ignore_eos,
            use_cache=self.cache_prompt,
            **more,
        )
