"""The races: a workload each, its contenders, and the settings that those try."""

from dataclasses import dataclass, field, replace

from benchmarks import architectures, corpora
from benchmarks.contenders import (
    CHUNKED,
    DPO,
    FLATTENING,
    GKD,
    GROUPED,
    LOGPROBS,
    MERGED,
    PADDING,
    PADLESS,
    PLAIN,
    PRECOMPUTED_DPO,
    REWARD,
    STOCK,
    TRL,
    UNSHARED,
    UNSHARED_LOGPROBS,
    Contender,
)
from benchmarks.runs import Setting
from benchmarks.workloads import Workload

SHARING = ("tools", "system", "logs", "logprobs", "reasoning", "no-prefix")
CHAT_STEP_TOKENS = 32768
PAIRS_LR = 1e-5
SMOL_PAD_ID = 2
DOCUMENTS = Workload(corpora.DOCUMENTS, timed_steps=2)
MASKED = Workload(corpora.BERT_DOCUMENTS, architectures.SMALL_BERT, max_length=512, timed_steps=4)


@dataclass(frozen=True)
class Race:
    """Precision and compiling belong to the race, so that no contender can differ in them."""

    workload: Workload
    batches: dict[Contender, list[int]]  # The contenders, with the sizes that each tries, the likeliest first.
    precision: str = "fp32"
    compiling: list[str | None] = field(default_factory=lambda: [None])  # The first is padless's way. Peers try all.
    attentions: list[str] = field(default_factory=lambda: ["sdpa"])  # That the peers try.

    def first_setting(self, contender: Contender) -> Setting:
        batch = next(iter(self.batches[contender]), None)
        return Setting(self.precision, self.compiling[0], batch, self.attentions[0] if contender.is_peer else None)

    def changes(self, contender: Contender) -> list[dict]:
        """Return what the contender tries in turn, each on its fastest setting so far."""
        changes = [{"batch": batch} for batch in self.batches[contender][1:]]
        if contender.is_peer:
            changes += [{"attention": attention} for attention in self.attentions[1:]]
            changes += [{"compile": way} for way in self.compiling[1:]]
        return changes


def cpu_races(native_bf16: bool) -> dict[str, Race]:
    long = replace(DOCUMENTS, max_length=8192, step_tokens=8192, timed_steps=1)
    races = {
        "text": Race(DOCUMENTS, {PADLESS: [], FLATTENING: [2, 1, 4], STOCK: [2], PADDING: [2], TRL: [1]}),
        "long": Race(long, {PADLESS: [], FLATTENING: [2, 4], TRL: [1]}),
        "chat": Race(replace(DOCUMENTS, corpus=corpora.CHATS), {PADLESS: [], FLATTENING: [4, 2]}),
        "lora": Race(replace(DOCUMENTS, lora_rank=16), {PADLESS: [], FLATTENING: [2, 1, 4]}),
        "masked": Race(MASKED, {PADLESS: [], GROUPED: [8, 4, 16], PADDING: [1, 2, 8]}),
    }
    if native_bf16:
        races["bf16"] = Race(DOCUMENTS, {PADLESS: [], FLATTENING: [4, 2, 8]}, "bf16")
    return races | _sharing_races() | _objective_races() | _architecture_races()


def _architecture_races() -> dict[str, Race]:
    hybrid = replace(DOCUMENTS, architecture=architectures.HYBRID)
    tools = Workload(corpora.TOOL_CHATS, architectures.HYBRID, 16384, warm_steps=0)
    t5 = Workload(corpora.CAPTIONS, architectures.T5_SMALL, 2048, 256, timed_steps=4)
    return {
        "hybrid": Race(hybrid, {PADLESS: [], GROUPED: [1, 2, 4]}),
        "hybrid-tools": Race(tools, {PADLESS: [], GROUPED: [1, 2]}),
        "t5": Race(t5, {PADLESS: [], GROUPED: [32, 16, 128]}),
    }


def _objective_races() -> dict[str, Race]:
    """Steps are counted in examples, so that every batch size of a peer gives padless's own gradient."""
    model = architectures.SMOL_8_LAYERS
    hh = Workload(corpora.HH, model.for_task("preference"), 12288, 1024, warm_steps=0, step_examples=32, lr=PAIRS_LR)
    ultrafeedback = replace(hh, corpus=corpora.ULTRAFEEDBACK, step_examples=16)
    reward = replace(hh, architecture=model.for_task("reward", num_labels=1, pad_token_id=SMOL_PAD_ID))
    chats = Workload(corpora.CHATS, model.for_task("distillation"), 6144, warm_steps=0, step_examples=32)
    classifier = architectures.SMALL_BERT.for_task("classification", num_labels=77)
    intents = Workload(corpora.INTENTS, classifier, 512, 512, warm_steps=4, timed_steps=60, step_examples=32, lr=5e-5)
    dpo = {PADLESS: [], PRECOMPUTED_DPO: [2, 1, 4], DPO: [2, 1]}
    return {
        "dpo": Race(hh, dpo),
        "dpo-ultrafeedback": Race(ultrafeedback, dpo),
        "reward": Race(reward, {PADLESS: [], REWARD: [4, 2, 1]}),
        "distillation": Race(
            replace(chats, teacher=architectures.SMOL), {PADLESS: [], CHUNKED: [1, 2, 4], GKD: [1, 2]}
        ),
        "classification": Race(intents, {PADLESS: [], GROUPED: [32, 16]}),
    }


def _sharing_races() -> dict[str, Race]:
    """Without sharing a step takes about a minute, so each race is one step, after a short warm-up."""

    def one_step(corpus: corpora.Corpus, step_tokens: int, max_length: int = 4096) -> Workload:
        return Workload(corpus, step_tokens=step_tokens, max_length=max_length, warm_steps=0)

    both = {PADLESS: [], UNSHARED: []}
    group = corpora.ANSWERS_A_PROMPT
    return {
        "tools": Race(one_step(corpora.TOOL_CHATS, CHAT_STEP_TOKENS), both | {FLATTENING: [1, 2, 4]}),
        "system": Race(one_step(corpora.SYSTEM_CHATS, CHAT_STEP_TOKENS), both | {FLATTENING: [1, 2]}),
        "logs": Race(one_step(corpora.LOGS, CHAT_STEP_TOKENS), both | {FLATTENING: [1, 2], MERGED: [1]}),
        "logprobs": Race(
            one_step(corpora.ANSWERS, CHAT_STEP_TOKENS),
            {LOGPROBS: [group], UNSHARED_LOGPROBS: [2, group], PLAIN: [2, 1, group]},
        ),
        "reasoning": Race(one_step(corpora.REASONING_CHATS, 16384, 8192), both | {FLATTENING: [1]}),
        "no-prefix": Race(one_step(corpora.DOCUMENTS, 8192, 2048), both | {FLATTENING: [2, 1, 4]}),
    }


def gpu_races(packed_attention: str) -> dict[str, Race]:
    """All are compiled, as padless's longer runs are. A peer's first batch size is meant to fit in 80 GB."""

    def race(workload: Workload, batches: dict[Contender, list[int]], compiling=("layers", "model")) -> Race:
        attentions = [packed_attention, "sdpa"] if FLATTENING in batches else ["sdpa"]
        return Race(workload, {PADLESS: []} | batches, "bf16", list(compiling), attentions)

    llama = Workload(corpora.RANDOM_DOCUMENTS, architectures.LLAMA_1B, 32768, warm_steps=4, timed_steps=10)
    lora = Workload(corpora.RANDOM_DOCUMENTS, architectures.LLAMA_8B, warm_steps=5, timed_steps=20, lora_rank=16)
    smol = Workload(corpora.RANDOM_DOCUMENTS, architectures.SMOL, warm_steps=20, timed_steps=60, profiled_steps=3)
    bert = replace(llama, architecture=architectures.BERT_BASE, max_length=512, warm_steps=10, timed_steps=30)
    marian = Workload(corpora.RANDOM_PAIRS, architectures.TRANSFORMER_BASE, 25000, 256, warm_steps=6, timed_steps=20)
    pairs = Workload(corpora.RANDOM_PREFERENCES, architectures.LLAMA_1B.for_task("preference"), 49152, 1024)
    pairs = replace(pairs, warm_steps=0, timed_steps=10, step_examples=128, lr=PAIRS_LR)
    return {
        "dpo": race(pairs, {PRECOMPUTED_DPO: [16, 8, 32]}, compiling=["layers"]),
        "tools": race(replace(llama, corpus=corpora.RANDOM_TOOL_CHATS), {UNSHARED: [], FLATTENING: [20, 40]}),
        "system": race(replace(llama, corpus=corpora.RANDOM_SYSTEM_CHATS), {UNSHARED: [], FLATTENING: [12, 24]}),
        "llama-1b": race(llama, {FLATTENING: [44, 88]}),
        # Compiling all 32 layers as one graph would not end in time.
        "llama-8b-lora": race(lora, {FLATTENING: [11, 22]}, compiling=["layers"]),
        "smol": race(smol, {FLATTENING: [22]}),
        "masked": race(bert, {GROUPED: [96, 48, 192]}),
        "translation": race(marian, {GROUPED: [430, 215, 860]}),
    }
