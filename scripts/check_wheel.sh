#!/bin/bash
# Builds the wheel from an sdist, and installs it in a clean environment with no compiler. There it
# must train natively on each given version of TensorFlow, upgraded in turn: by default 2.19 and 2.22.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export PIP_DISABLE_PIP_VERSION_CHECK=1
(($#)) || set -- 2.19 2.22

"${PYTHON:-python3}" -m venv user
user/bin/pip install --quiet --no-compile 'setuptools>=70.1'
(cd "$root" && "$work/user/bin/python" -c \
  'import sys; from build_support import backend; backend.build_sdist(sys.argv[1])' "$work") \
  >sdist.log 2>&1 || { cat sdist.log; exit 1; }
mkdir source && tar --extract --strip-components=1 --directory=source --file ./*.tar.gz
make --directory=source wheel ARGS="$*" >wheel.log 2>&1 || { tail -n 50 wheel.log; exit 1; }
tail -n 2 wheel.log

user/bin/pip install --quiet --no-compile "tensorflow-cpu==$1.*" source/dist/*.whl
for version; do
  user/bin/pip install --quiet --no-compile "tensorflow-cpu==$version.*"
  PATH=$work/user/bin tf-optim doctor
  PATH=$work/user/bin tf-optim train --steps 20
done
echo "The wheel trains natively on TensorFlow $*."
