#!/usr/bin/env bash
# Usage: try_jax_releases.sh PYTHON [VERSION...]
# Compiles every operator and a DeePMD step on each JAX version, by default on all from the oldest
# that jaxops supports. It replaces the JAX in PYTHON's environment.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
shift

oldest=$(sed -n 's/.*"jax>=\([0-9.]*\).*/\1/p' pyproject.toml)
versions=${*:-$("$python" -m pip index versions jax | sed -n 's/^Available versions: //p' |
    tr -d ' ' | tr ',' '\n' | sed "/^$oldest\$/q")}

failed=()
for version in $versions; do
    echo "JAX $version"
    "$python" -m pip install --quiet "jax==$version" &&
        "$python" -m pytest -q -n auto --maxprocesses 8 --dist worksteal \
            tests/test_compiles_in_time.py "tests/test_docs.py::test_examples_run[README.md]" ||
        failed+=("$version")
done
if ((${#failed[@]})); then
    echo "jaxops fails on JAX ${failed[*]}" >&2
    exit 1
fi
