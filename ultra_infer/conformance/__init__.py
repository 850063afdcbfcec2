"""The suites that judge a backend."""
