"""Tiny random models, and a runner that says what it is told."""

import copy
import threading

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from sluiceway.contracts.job import Job
from sluiceway.contracts.outputs import Output
from sluiceway.contracts.progress import Progress
from sluiceway.contracts.settings import Settings
from sluiceway.engine.loading import load_engine

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START, END, TURN_END = 0, 1, 2
CONTROL_TOKENS = ["<s>", "</s>", "<|im_end|>", "<|im_start|>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n"
)


def finish_tokenizer(backend):
    """Both the template and the tokenizer add a start token, as Llama's do."""
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    backend.add_special_tokens(CONTROL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def byte_tokenizer():
    merges = [("c", "a"), ("ca", "t"), ("l", "o"), ("lo", "g"), ("Ġ", "a")]
    pieces = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return finish_tokenizer(backend)


def sentencepiece_tokenizer():
    """Llama 2's kind: a word carries its space, the first space is dropped, and rare characters become bytes."""
    pieces = [*CONTROL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz", "▁a"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return finish_tokenizer(backend)


SHAPE = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
# No size fills a vector or a tile, and the window fills no block.
AWKWARD = SHAPE | {
    "hidden_size": 42,
    "intermediate_size": 53,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "head_dim": 22,
    "sliding_window": 21,
}
GEMMA = AWKWARD | {"query_pre_attn_scalar": 9, "tie_word_embeddings": True}
FAMILIES = {
    "llama": SHAPE,
    "qwen2": AWKWARD | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": AWKWARD | {"use_sliding_window": True, "max_window_layers": 2, "attention_bias": True},
    "mistral": AWKWARD,
    "gemma2": GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": SHAPE | {"hidden_size": 80, "intermediate_size": 53, "sliding_window": 21, "partial_rotary_factor": 0.7},
    "gpt2": {"n_embd": 42, "n_head": 6, "n_layer": 3, "n_inner": 53, "n_positions": 4096},
    "mixtral": AWKWARD | {"num_local_experts": 5, "num_experts_per_tok": 2},
    "qwen3_moe": AWKWARD
    | {
        "use_sliding_window": True,
        "num_experts": 19,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 27,
        "mlp_only_layers": [1],
    },
}


def save_tiny_model(folder, dtype=torch.float32, shard_size="1GB", generation=None, family="llama", **changes):
    """`family` is one of FAMILIES, or gemma3, which nests gemma3_text beside a vision tower."""
    tokenizer = byte_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": START, "eos_token_id": END, "pad_token_id": None}
    fields = copy.deepcopy(
        FAMILIES.get(family, FAMILIES["gemma3_text"]) | tokens | {"initializer_range": 0.2} | changes
    )
    if family == "gemma3":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        fields = {"text_config": fields, "vision_config": vision, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start at one and biases at zero, which would hide their misuse
            parameter.data += torch.randn_like(parameter) * 0.2
    model.generation_config.update(eos_token_id=[END, TURN_END], **generation or {})
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_engine(model, **settings):
    return load_engine(Settings(model=model, **{"device": "cpu", "threads": 1, "kv_cache_tokens": 8192} | settings))


def make_job(prompt="Hello", tenant="acme", priority="normal", **options):
    return Job.checked({"prompt": prompt, **options}, tenant=tenant, priority=priority)


def run_jobs(engine, jobs):
    """Each job's progress, added up from its events."""
    progress = {engine.add(job).job.id: Progress() for job in jobs}
    while engine.scheduler.has_work:
        for generation in engine.step():
            if generation.job.id in progress:
                progress[generation.job.id].apply(generation.take_event())
    return list(progress.values())


def outputs_of(progress):
    first = {name: getattr(progress, name) for name in ("token_ids", "finish_reason", "logprobs", "tool_calls")}
    return progress.samples or [Output(text=progress.output, **first)]


class ScriptedRunner:
    def __init__(self, token_ids):
        self.token_ids = token_ids

    def run(self, plan, samplings, on_progress):
        return [self.token_ids[min(sampling.position, len(self.token_ids) - 1)] for sampling in samplings]


class GatedRunner:
    """Lets a test hold the engine still, or pass it a number of steps."""

    def __init__(self, engine):
        self.runner = engine.runner
        self._engine = engine
        self._steps = None

    def hold(self):
        # So that a step is a token, and an event.
        self._engine.speculates, self._engine.scheduler.pacing.hold_seconds = False, 0
        self._steps = threading.Semaphore(0)

    def allow(self, steps):
        self._steps.release(steps)

    def open(self):
        steps, self._steps = self._steps, None
        if steps:
            steps.release()

    def run(self, *arguments):
        if steps := self._steps:
            steps.acquire()
        return self.runner.run(*arguments)
