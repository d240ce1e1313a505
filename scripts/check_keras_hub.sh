#!/bin/bash
# Tests the recipes and LoRA on keras-hub's models. That needs an older Keras than the other tests.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${VENV:-.venv}/bin/python
packages=build/keras_hub

"$python" -m pip install --quiet --disable-pip-version-check --upgrade --target "$packages" \
  --no-deps 'keras-hub==0.32.*' 'keras==3.15.*'
"$python" -m pip install --quiet --disable-pip-version-check --upgrade --target "$packages" \
  kagglehub regex 'tokenizers<1' sentencepiece
export PYTHONPATH=$packages
"$python" -c 'import keras_hub'  # or the tests would skip
"$python" -m pytest -q tests/config/test_keras_hub.py
