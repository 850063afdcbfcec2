"""Generating text with a decoder: prompts, the scheduler, KV caches, sampling and sessions.

A request passes through the modules in this order:

1. `prompts` turns it into tokens, with the help of `messages`, `chat_text`, `chat_template`, `tool_calling` and
   `images`. For an encoder-decoder, `source_prompts` sets them aside for the `source_encoder`.
2. A `sequence` makes a job of those (`jobs`, `generation_job`). A user's `session` is a thin layer on it.
3. The `scheduler` decides which jobs run, finds their KV caches in the `prefix_cache`, and runs their `steps` on the
   `decoder`.
4. `token_picker` chooses each token, by `sampling` on the host or by `sampler_graph` on the device. `constraint`
   holds the choice to one of the `grammars`, `token_rules` forbid tokens, and `speculation` drafts tokens ahead,
   from `prompt_lookup` or a `draft_model`.
5. `answer_reader` collects the tokens, `answer` turns them into text, which `answer_parser` splits into reasoning,
   text and tool calls, and `stream` hands those to the caller.
"""
