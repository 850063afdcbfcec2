"""Finding named entities, or any other labelled spans, in a text."""
