# Each target makes the environment that it needs.
PYTHON ?= python3

.PHONY: demo test test-live test-vision test-gpu test-install test-all lint bench matrix

demo: .venv/installed
	.venv/bin/ultra-infer run configs/chat.yaml "Why is the sky blue?"

test: .venv-dev/installed
	.venv-dev/bin/python -m pytest

test-live: .venv-live/tensorrt-10 .venv-live/tensorrt-11
	.venv-live/bin/python -m pytest -m live

test-vision: .venv-vision/installed
	.venv-vision/bin/python -m pytest -m vision

test-gpu: .venv-dev/installed
	tests/gpu/with_adapter.sh .venv-dev/bin/python -m pytest -m gpu

test-install: .venv-dev/installed
	PYTHON=$(PYTHON) tests/install.sh .venv-dev/bin/python

test-all: test test-live test-vision test-gpu test-install

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

bench: .venv-live/text-and-speech-peers .venv-vision/installed .venv-peers/llama .venv-peers/llama-server
	.venv-live/bin/python benchmarks/all.py $(ONLY)

matrix: .venv-dev/installed
	tests/gpu/with_adapter.sh .venv-dev/bin/python docs/support_matrix.py $(ONLY)

.venv/installed: REQUIREMENTS = -e .
.venv-dev/installed: REQUIREMENTS = -e '.[dev]'
.venv-live/installed: REQUIREMENTS = -e '.[dev]' -r tests/requirements-live.txt
.venv-vision/installed: REQUIREMENTS = -e '.[dev]' -r tests/requirements-vision.txt
.venv-peers/installed: REQUIREMENTS = -r benchmarks/requirements-peers.txt
.venv-live/installed: tests/requirements-live.txt
.venv-vision/installed: tests/requirements-vision.txt

.venv-live/text-and-speech-peers: .venv-live/installed
	.venv-live/bin/python -m pip install --quiet fastembed faster-whisper
	touch $@

# llama.cpp is compiled for this CPU, which needs a C++ compiler.
.venv-peers/llama: .venv-peers/installed
	.venv-peers/bin/python -m pip uninstall --quiet --yes torchvision  # It is not needed, and breaks beside this torch.
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF" \
		.venv-peers/bin/python -m pip install --quiet --no-cache-dir --no-binary llama-cpp-python llama-cpp-python
	touch $@

# conda-forge's build of its server does not use AVX2, so a second one is compiled from the source in that package.
.venv-peers/llama-server: .venv-peers/installed
	.venv-peers/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@-source llama-cpp-python
	tar --extract --strip-components 1 --directory $@-source --file $@-source/*.tar.gz
	cmake -S $@-source/vendor/llama.cpp -B $@-build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF \
		-DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
	cmake --build $@-build --target llama-server --parallel 2
	cp $@-build/bin/llama-server $@

# Two versions of one package, so each gets a folder of its own.
.venv-live/tensorrt-%: .venv-live/installed
	.venv-live/bin/python -m pip install --quiet --upgrade --no-deps --target $@ "tensorrt-cu13-bindings==$*.*"
	touch $@

%/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --no-compile $(REQUIREMENTS)
	touch $@
