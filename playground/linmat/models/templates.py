"""Chat templates. They come with a model, from a stranger, so they run in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from ..core.errors import ArgumentError, FormatError, LinmatError


def _refuse(message: str) -> NoReturn:
    raise ArgumentError(f"chat: the model's template refuses these messages: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    """With the settings and helpers that transformers gives a template."""
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """`{% generation %}` marks the answers for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    extensions: list[Any] = ["jinja2.ext.loopcontrols", Generation]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return sandbox.from_string(source)


def render(source: str | None, messages: Any, variables: Mapping[str, Any]) -> str:
    """The text that asks the model for the next answer."""
    if source is None or (isinstance(source, str) and not source.strip()):
        raise ArgumentError("chat: this model has no chat template. Use generate, or load its Instruct version.")
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise ArgumentError(
            f'chat: messages is {messages!r:.60}, but must be a list such as [{{"role": "user", "content": "Hi"}}].'
        )
    for index, message in enumerate(messages):
        match message:
            case {"role": str(), "content": str()} | {"role": str(), "tool_calls": list()}:
                pass
            case _:
                raise ArgumentError(
                    f'chat: message {index} is {message!r:.60}, but needs a "role" and a "content" str.'
                )
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        text: str = _compiled(source).render({**defaults, **variables, "messages": messages})
    except (LinmatError, ImportError):
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise FormatError(f"the model's chat template failed: {type(error).__name__}: {error}") from None
    return text
