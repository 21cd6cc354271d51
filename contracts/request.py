"""What to generate: a prompt and its options."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, field_validator, model_validator
from pydantic_core import to_json

from sluiceway.contracts import limits
from sluiceway.contracts.fields import Integer, JsonObject, Name, Number, Text, TokenIds
from sluiceway.contracts.schemas import ClassSchema, Schema
from sluiceway.contracts.tools import NamedTool, Tool, ToolCall, ToolChoice


def _switch_to_count(value: Any) -> Any:
    return (0 if value else None) if isinstance(value, bool) else value


Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
TokenId = Annotated[Integer, Field(ge=0)]
StopString = Annotated[Text, Field(min_length=1, max_length=limits.MAX_STOP_CHARACTERS)]
Alternatives = Annotated[
    Annotated[Integer, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)] | None, BeforeValidator(_switch_to_count)
]


class Options(TypedDict, total=False):
    """The keyword arguments that become a `Request`, for editors and type checkers."""

    raw: bool
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    prompt_logprobs: int | None
    n: int | None
    choices: Sequence[str] | None
    regex: str | None
    json_schema: Mapping[str, Any] | type[BaseModel] | None
    tools: Sequence[Mapping[str, Any] | Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    one_tool_call: bool
    template_arguments: Mapping[str, Any] | None


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    role: Literal["system", "user", "assistant", "tool"]
    content: Text | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: Name | None = None
    name: Name | None = None

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.tool_calls:
            if self.role != "assistant":
                raise ValueError("only an assistant's message has tool_calls")
        elif self.content is None:
            raise ValueError("content is required")
        return self


def _prompt_kind(prompt: Any) -> str | None:
    if isinstance(prompt, str):
        return "text"
    if isinstance(prompt, list | tuple) and prompt:
        return "messages" if isinstance(prompt[0], Mapping | Message | str) else "token_ids"
    return None


class Request(BaseModel):
    """An option left at None follows the model's own defaults."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    prompt: Annotated[
        Annotated[Text, Tag("text")]
        | Annotated[list[Message], Field(fail_fast=True), Tag("messages")]
        | Annotated[TokenIds, Tag("token_ids")],
        Discriminator(
            _prompt_kind,
            custom_error_type="prompt",
            custom_error_message="must be a string, or a non-empty list of messages or of token ids",
        ),
    ]
    raw: bool = False
    max_tokens: Annotated[Integer, Field(ge=1)] | None = None
    temperature: Annotated[Number, Field(ge=0)] | None = None
    top_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    top_k: Annotated[Integer, Field(ge=0)] | None = None
    min_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    seed: Integer | None = None
    stop: Annotated[list[StopString], Field(max_length=limits.MAX_STOP_STRINGS)] | None = None
    ignore_eos: bool = False
    repetition_penalty: Annotated[Number, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[Number, Field(ge=-2, le=2)] | None = None
    logit_bias: dict[TokenId, Annotated[Number, Field(ge=-100, le=100)]] | None = None
    logprobs: Alternatives = None
    prompt_logprobs: Alternatives = None
    n: Annotated[Integer, Field(ge=1, le=limits.MAX_SAMPLES)] | None = None
    choices: Annotated[list[Text], Field(min_length=1, max_length=limits.MAX_CHOICES)] | None = None
    regex: Annotated[Text, Field(min_length=1)] | None = None
    json_schema: Schema | None = None
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    one_tool_call: bool = False
    template_arguments: JsonObject | None = None

    @property
    def is_chat(self) -> bool:
        return not self.raw and _prompt_kind(self.prompt) != "token_ids"

    @property
    def prompt_characters(self) -> int:
        if isinstance(self.prompt, str):
            return len(self.prompt)
        if not self.is_chat:
            return 0
        messages = [message for message in self.prompt if isinstance(message, Message)]
        return sum(len(to_json(m) if m.tool_calls else m.content or "") + len(m.role) for m in messages)

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, NamedTool):
            return [tool for tool in self.tools or () if tool.name == self.tool_choice.name]
        return self.tools if self.tools and self.tool_choice != "none" else []

    @property
    def constraint(self) -> str | None:
        """The name of the option that the answer must follow."""
        if self.choices is not None:
            return "choices"
        if self.regex is not None:
            return "regex"
        if self.json_schema is not None:
            return "json_schema"
        return "tools" if self.tool_choice not in (None, "auto", "none") else None

    @property
    def answer_class(self) -> type[BaseModel] | None:
        return self.json_schema.source if isinstance(self.json_schema, ClassSchema) else None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_string(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.raw and _prompt_kind(self.prompt) == "messages":
            raise ValueError("raw: messages need the chat template; send a string instead")
        if self.tools or self.tool_choice or self.template_arguments:
            self._check_template_options()
        if constraint := self.constraint:
            self._check_constraint(constraint)
        _check_size("prompt: the request takes", self.model_dump_json(exclude_defaults=True).encode())
        return self

    def _check_template_options(self) -> None:
        if not self.is_chat and (self.tools or self.template_arguments):
            field = "tools" if self.tools else "template_arguments"
            raise ValueError(f"{field}: they go into the chat template, which raw text and token ids skip")
        if len({tool.name for tool in self.tools or ()}) < len(self.tools or ()):
            raise ValueError("tools: two have the same name")
        if self.tool_choice not in (None, "auto", "none") and not self.callable_tools:
            raise ValueError("tool_choice: it asks for a tool that is not among tools")
        _check_size("tools: they take", to_json(self.tools), limits.MAX_CONSTRAINT_BYTES)

    def _check_constraint(self, constraint: str) -> None:
        # A stop string would cut the answer short, and yet pass for its end.
        clashes = {
            "regex": self.regex is not None,
            "json_schema": self.json_schema is not None,
            "tools": self.callable_tools,
            "stop": self.stop,
            "ignore_eos": self.ignore_eos,
        }
        for other, is_set in clashes.items():
            if is_set and other != constraint:
                mine = "a required or named tool" if constraint == "tools" else constraint
                raise ValueError(f"{other}: cannot be combined with {mine}")
        _check_size(f"{constraint}: it takes", to_json(getattr(self, constraint)), limits.MAX_CONSTRAINT_BYTES)


def _check_size(subject: str, as_json: bytes, limit: int = limits.MAX_REQUEST_BYTES) -> None:
    if len(as_json) > limit:
        raise ValueError(f"{subject} {len(as_json):,} bytes as JSON; the limit is {limit:,}")
