#!/usr/bin/env bash
# Runs the main job outside the checkout: from a wheel, and then from an install by git URL.
# The argument is a Python that has the dev extra.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
dev=$root/$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$dev" -c "from PIL import Image; from skimage import data; Image.fromarray(data.chelsea()).save('cat.jpg')"
"$dev" -m build --outdir dist "$root" >/dev/null
"${PYTHON:-python3}" -m venv env

for source in dist/*.whl "git+file://$root"; do
    env/bin/python -m pip install --quiet --no-compile "$source"
    ULTRA_INFER_CACHE=$work/cache env/bin/ultra-infer run microsoft/resnet-50 cat.jpg | grep " cat"
    env/bin/python -c "import importlib.resources as r; assert (r.files('ultra_infer.debug') / 'report.html').is_file()"
    env/bin/python -c "import importlib.resources as r; assert (r.files('ultra_infer.serving') / 'static/main.js').is_file()"
    env/bin/python -m pip uninstall --quiet --yes ultra-infer
done
