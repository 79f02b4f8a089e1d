"""From text to tokens and back: tokenizers, chat templates, reasoning and tool calls."""
