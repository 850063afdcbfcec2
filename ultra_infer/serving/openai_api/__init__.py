"""The routes of OpenAI's API that generate text. docs/openai.md describes them.

Three have a module for their request and one for their handler: `chat_request.py` and `chat.py`,
`completion_request.py` and `completions.py`, `responses_request.py` and `responses.py`. They generate through
`job.py`. `audio.py` has the two routes that transcribe speech.
"""
