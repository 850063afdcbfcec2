# Each target makes the environment that it needs.
PYTHON ?= python3

.PHONY: demo test test-live test-all lint bench

demo: .venv/installed
	.venv/bin/ultra-infer run configs/chat.yaml "Why is the sky blue?"

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest

test-live: .venv-live/installed
	.venv-live/bin/python -m pytest -m live

test-all: test test-live

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

bench: .venv-live/installed
	.venv-live/bin/python benchmarks/all.py

.venv/installed: REQUIREMENTS = -e .
.venv-dev/installed: REQUIREMENTS = -e '.[dev,ocr,serve]'
.venv-live/installed: REQUIREMENTS = -e '.[dev,export,ocr,ray,serve]' -r tests/requirements-live.txt
.venv-live/installed: tests/requirements-live.txt

%/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --no-compile $(REQUIREMENTS)
	touch $@
