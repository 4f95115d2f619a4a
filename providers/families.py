"""What differs from one model to the next, as one table.

The sources are the `openai` and `anthropic` SDKs and pydantic-ai's model profiles, and each maker's
guide to images and PDFs. Each maker's last row takes the models that are newer than the table, and
gives them the form of request that all of that maker's models accept.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from haltwise.providers.media import Vision


def _tiles(base: int, each: int) -> Vision:
    """OpenAI's older rule. An image is scaled down to at most 768 by 2,048 pixels."""
    return Vision(512, each, 8, page=base + 8 * each, base=base)


def _patches(multiplier: float, most: int = 4096) -> Vision:
    """OpenAI's newer rule. 4,096 patches are 2,048 pixels square, the limit of high detail."""
    return Vision(32, multiplier, most, page=int(4096 * multiplier))


def _claude(most: int) -> Vision:
    """A token for each patch, or for 750 pixels, which is 5% more. A page is also an image."""
    return Vision(28, 1.05, most, page=int(most * 1.05))


_DEAREST = _tiles(2833, 5667)


class ModelFamily(NamedTuple):
    """A group of models with the same rules. The defaults are for a name that tells nothing.

    Attributes:
        reasons: It reasons unless the request turns that off.
        sampling: When it takes `temperature` and `top_p`.
        sampling_together: It takes both of those in one request.
        chat_tools: When OpenAI's Chat Completions lets it have tools. "by default" means
            that the request names no reasoning effort, or "none".
        newer_cap_field: On Chat Completions it rejects `max_tokens`, even behind a gateway.
        encrypted_reasoning: It takes a request for its reasoning in encrypted form.
        forced_call: It takes a `tool_choice` that demands a call.
        output_schema: It takes a schema for its output.
        binds_reasoning: It rejects its reasoning once anything that came before has changed.
        max_output: The highest output cap that it takes, if that is known.
        writes_cache: It writes the prompt cache unasked, and bills that above the input rate.
        caps_reasoning: The output cap covers its reasoning.
        vision: What it bills for an image or a page. An unknown name may stand for any model, so
            its images follow the dearest rule, which is gpt-4o-mini's.
        context: The most input that it takes.
        o200k: Its tokenizer is known to be OpenAI's o200k_base.
        plain_requests: Its server is known to add next to nothing to a request of plain text.
    """

    reasons: bool = False
    sampling: Literal["always", "without reasoning", "never"] = "always"
    sampling_together: bool = True
    chat_tools: Literal["always", "by default", "without reasoning", "never"] = "always"
    newer_cap_field: bool = False
    encrypted_reasoning: bool = True
    forced_call: bool = True
    output_schema: bool = True
    binds_reasoning: bool = False
    max_output: int | None = None
    writes_cache: bool = False
    caps_reasoning: bool = True
    vision: Vision = _DEAREST._replace(page=10_000)
    context: int = 1_050_000
    o200k: bool = False
    plain_requests: bool = False

    def takes_tools_on_chat(self, effort: object) -> bool:
        """Whether OpenAI's Chat Completions allows tools at `effort`, or at the default if None."""
        if self.chat_tools in ("always", "never"):
            return self.chat_tools == "always"
        if effort is None:
            return self.chat_tools == "by default" or not self.reasons
        return effort == "none"


UNKNOWN = ModelFamily()

_MINI, _NANO = _patches(1.62), _patches(2.46)

_GPT_4 = ModelFamily(encrypted_reasoning=False, max_output=16_384, vision=_tiles(85, 170))
_GPT_4_1 = _GPT_4._replace(max_output=32_768)
_GPT_5 = ModelFamily(reasons=True, sampling="never", newer_cap_field=True, vision=_tiles(75, 150))
_GPT_5_1 = ModelFamily(sampling="without reasoning", newer_cap_field=True, vision=_patches(1.2))
_GPT_5_4 = _GPT_5_1._replace(chat_tools="without reasoning", vision=_patches(1.2, 10_000))
_GPT_5_6 = _GPT_5_4._replace(reasons=True, writes_cache=True, vision=_patches(1.2, 30_000))
_GPT_6_2 = _GPT_5._replace(chat_tools="never", writes_cache=True, vision=_GPT_5_6.vision)
_NO_CHAT_TOOLS = _GPT_5._replace(chat_tools="never", vision=_patches(1.72, 10_000))

_CLAUDE_4_5 = ModelFamily(
    sampling="without reasoning", sampling_together=False, max_output=64_000, vision=_claude(1568)
)
_CLAUDE_4_7 = ModelFamily(sampling="never", max_output=128_000, vision=_claude(4784))
_CLAUDE_5 = _CLAUDE_4_7._replace(reasons=True)
_CLAUDE_5_5 = _CLAUDE_5._replace(forced_call=False, binds_reasoning=True)

_OPENAI = {
    r"gpt-(oss|j\b|neo|sw3|2\b)": UNKNOWN,  # Open weights, which other servers run.
    r"gpt-4o-mini": _GPT_4._replace(vision=_DEAREST, context=128_000),
    r"gpt-4o|chatgpt-4": _GPT_4._replace(context=128_000),
    r"gpt-4\.?1-mini": _GPT_4_1._replace(vision=_MINI),
    r"gpt-4\.?1-nano": _GPT_4_1._replace(vision=_NANO),
    r"gpt-4\.?1(?!\d)": _GPT_4_1,
    r"gpt-(35?|4)(?!\d)|gpt-5-chat|gpt-audio": _GPT_4,
    r"gpt-5(\.[1-5])?-(pro|cyber)|gpt-5(\.[12])?-codex|codex-": _NO_CHAT_TOOLS,
    r"o[134].*-(pro|deep-research)": _NO_CHAT_TOOLS,
    r"gpt-5\.3-codex": _GPT_5_1._replace(chat_tools="never"),
    r"o4(-|$)": _GPT_5._replace(max_output=100_000, vision=_patches(1.72), context=200_000),
    r"o[13](-|$)": _GPT_5._replace(max_output=100_000, context=200_000),
    r"gpt-5-mini": _GPT_5._replace(vision=_MINI, context=400_000),
    r"gpt-5-nano": _GPT_5._replace(vision=_NANO, context=400_000),
    r"gpt-5(-|$)": _GPT_5._replace(context=400_000),
    r"gpt-5\.1-chat": _GPT_5._replace(max_output=16_384),
    r"gpt-5\.[23]-chat": _GPT_5._replace(max_output=16_384, vision=_GPT_5_1.vision),
    r"gpt-5\.1(-|$)": _GPT_5_1._replace(vision=_GPT_5.vision, context=400_000),
    r"gpt-5\.[23](-|$)": _GPT_5_1._replace(context=400_000),
    r"gpt-5\.4-mini": _GPT_5_4._replace(vision=_patches(1.62, 10_000)),
    r"gpt-5\.4-nano": _GPT_5_4._replace(vision=_patches(2.46, 10_000)),
    r"gpt-5\.4(-|$)": _GPT_5_4,
    r"gpt-5\.5(-|$)": _GPT_5_4._replace(reasons=True, chat_tools="by default"),
    r"gpt-5\.6(-|$)|gpt-6-(sol|luna)|gpt-6\.1-terra": _GPT_5_6,
    r"gpt-6(\.[23])?-astra|gpt-6\.[12]-sol": _GPT_6_2,
    r"gpt-|o\d+(-|$)": _GPT_6_2._replace(encrypted_reasoning=False, vision=_patches(2.46, 30_000)),
}

# Gateways write 4.5 for 4-5.
_ANTHROPIC = {
    r"claude-(3|4-|(sonnet|opus)-4([-.][01]\b|[-@]\d{8}|$))": _CLAUDE_4_5._replace(
        output_schema=False, max_output=None
    ),
    r"claude-(haiku|opus)-4[-.]5\b": _CLAUDE_4_5._replace(context=200_000),
    r"claude-sonnet-4[-.]5\b": _CLAUDE_4_5,
    r"claude-(sonnet|opus)-4[-.]6\b": _CLAUDE_4_5._replace(max_output=128_000),
    r"claude-opus-4[-.][78]\b": _CLAUDE_4_7,
    r"claude-(sonnet|opus|fable|mythos)-5([-@]\d{8}|$)": _CLAUDE_5,
    r"claude-haiku-5[-.]5\b": _CLAUDE_5_5._replace(forced_call=True),
    r"claude-mythos-5[-.]1\b": _CLAUDE_5_5._replace(binds_reasoning=False),
    r"claude-((sonnet|opus)-5[-.][56]|fable-5[-.][12]|mythos-5[-.]2)\b": _CLAUDE_5_5,
    r"claude-": _CLAUDE_5_5._replace(max_output=None),
}

_OTHERS = {
    # Google. What all of its models ask of a request is in its `Vendor`. Before Gemini 3, an
    # image is cut into crops of 256 pixels or more, and the text of a scanned page is billed.
    r"gemini-2": ModelFamily(vision=Vision(256, 258, 24, page=3258, base=258)),
    r"gemini-3": ModelFamily(vision=Vision(1, 0, 1, page=1120, base=1120)),
    # Mistral. A token for each patch of 16 pixels or more, and one for the end of each row.
    r"(mi|pix|mini|magi)s?tral-": ModelFamily(vision=Vision(16, 1, 4096, page=10_000, base=128)),
    # xAI.
    r"grok-(2|.*non-reasoning)": UNKNOWN,
    r"grok-": ModelFamily(reasons=True, caps_reasoning=False),
}

# Patterns are slow to compile, so a name's start picks the rows to try. The first match wins.
_MAKERS = {("gpt-", "chatgpt-", "codex-", "o"): _OPENAI, ("claude-",): _ANTHROPIC}

# What stands before the maker's own name in "ft:gpt-4o", "openai/gpt-5" or "us.anthropic.claude-".
_ROUTE = re.compile(r"ft:|.*/|([a-z-]+\.)+")


@lru_cache(maxsize=1024)
def family_of(model: str) -> ModelFamily:
    name = model.strip().lower()
    route = _ROUTE.match(name)
    name = name[route.end() :] if route else name
    rows = next((rows for start, rows in _MAKERS.items() if name.startswith(start)), _OTHERS)
    return next((row for pattern, row in rows.items() if re.match(pattern, name)), UNKNOWN)


_O200K = r"(openai/)?(gpt-(4o|4\.1|5(\.[1-6])?)|o[134])(-|$)"


@lru_cache(maxsize=1024)
def family_at(provider: str, model: str) -> ModelFamily:
    """With what holds only at these providers. A gateway may give any model a famous name."""
    return family_of(model)._replace(
        o200k=provider in ("openai", "openrouter") and bool(re.match(_O200K, model)),
        plain_requests=provider in ("openai", "anthropic"),
    )
