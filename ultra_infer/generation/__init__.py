"""Generating text with a decoder: prompts, KV caches, sampling and sessions.

A request passes through the modules in this order:

1. `prompts` turns it into tokens, with the help of `messages`, `chat_template` and `images`.
2. `sequence_runner` runs the prefill and the decode loop. A user's `session` is a thin layer on it.
3. `token_picker` chooses each token, by `sampling` on the host or by `sampler_graph` on the device. `constraint`
   limits the choice, and `speculation` drafts tokens ahead.
4. To get logits, `sequence` feeds its tokens to its `kv_cache`. `step_batcher` runs the steps of several sequences as
   one, on the `decoder`.
5. `answer` turns the tokens into text and ends it, and `stream` hands it to the caller.
"""
