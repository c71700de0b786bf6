"""From the prompt to token ids, and from new ids to text."""

from __future__ import annotations

import datetime
import re
from typing import NoReturn

import jinja2.sandbox
from checkpoint import Checkpoint
from settings import ModelError
from tokenizers import Tokenizer


class Text:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, path = checkpoint, checkpoint.folder / "tokenizer.json"
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises nothing narrower
            raise ModelError(f"can't read {path}: {error}") from None
        # A fine-tuned model's file often keeps the lengths that it was trained with.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._shown: list[int] = []
        self._held: list[int] = []

    def encode(self, prompt: str, chat: bool) -> list[int]:
        if re.search("[\ud800-\udfff]", prompt):
            raise ModelError("the prompt has bytes that are not text in this locale; set the terminal to UTF-8")
        ids: list[int] = self._tokenizer.encode(self._chat(prompt) if chat else prompt, add_special_tokens=not chat).ids
        if not ids:
            raise ModelError("the prompt has no tokens; give some text with --prompt")
        if max(ids) >= (vocabulary := self._checkpoint.size("vocab_size", max(ids) + 1)):
            raise ModelError(
                f"the prompt's token {self._tokenizer.id_to_token(max(ids))!r} has id {max(ids)}, but the model has "
                f"{vocabulary} tokens; use the tokenizer.json that belongs to it"
            )
        return ids

    def step(self, token: int, last: bool) -> str:
        """The text that `token` completes; a character can take several tokens."""
        self._held.append(token)
        # A token's leading space depends on what comes before it.
        before, after = map(self._tokenizer.decode, (self._shown, self._shown + self._held))
        if not last and (after == before or after.endswith("\N{REPLACEMENT CHARACTER}")):
            return ""
        # With byte tokens, one bad byte spoils the characters before it, which are already shown.
        text: str = after[len(before) :] if after.startswith(before) else self._tokenizer.decode(self._held)
        self._shown, self._held = self._held, []
        return text

    def _chat(self, prompt: str) -> str:
        """`prompt` as a user's turn, in the model's own template."""
        read, path = self._checkpoint.json, self._checkpoint.folder / "chat_template.jinja"
        settings = read("special_tokens_map.json") | read("tokenizer_config.json")
        template = path.read_text(encoding="utf-8") if path.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not isinstance(template, str):
            raise ModelError("--chat needs a chat template, and this model has none; leave the option out")
        # These tags only mark the assistant's part for training.
        template = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if 1"), template)
        tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return jinja.from_string(template).render(
                messages=[{"role": "user", "content": prompt}],
                tools=None,
                documents=None,
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=datetime.datetime.now().strftime,
                **tokens,
            )
        except jinja2.TemplateError as error:
            raise ModelError(f"the model's chat template fails: {error}; leave --chat out") from None


def _refuse(message: str) -> NoReturn:
    raise ModelError(f"the chat template refuses the prompt: {message}")
