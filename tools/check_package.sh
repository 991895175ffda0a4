#!/usr/bin/env bash
# Builds the last commit's wheel and sdist, installs them as users would, and tries them outside the
# checkout. The argument is a Python that has `build`.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

try_operators() {
    env/bin/python - <<'END'
import importlib.resources, math, jax, jaxops
assert "site-packages" in jaxops.__file__
assert importlib.resources.files(jaxops).joinpath("py.typed").is_file()
assert math.isclose(jax.grad(jaxops.tanh)(10.0), math.cosh(10) ** -2, rel_tol=1e-6)
END
}

try_training() {
    env/bin/python "$checkout/examples/deepmd_demo.py" --steps 2 --workdir "$1" >"$1.log" 2>&1 ||
        { cat "$1.log"; exit 1; }
    test -s "$1/model.dp"
}

install() { env/bin/python -m pip install --quiet --no-compile "$@"; }

git clone --quiet "$checkout" source  # Building writes into the tree.
"$python" -m build --quiet --outdir dist source  # The wheel is built from the sdist.
wheel=$(echo dist/*.whl)
"$python" -m zipfile --list "$wheel" | grep licenses/LICENSE >/dev/null
"$python" -m venv env

install "$wheel"
try_operators
if env/bin/jaxops-dp train input.json 2>message; then exit 1; fi
grep --fixed-strings '[deepmd]' message

# Both installs must hold the same code, so what works from one works from the other.
env/bin/python -m pip uninstall --quiet --yes jaxops
install "git+file://$checkout"
try_operators
"$python" -m zipfile --extract "$wheel" unpacked
diff --recursive --exclude __pycache__ unpacked/jaxops env/lib/python*/site-packages/jaxops

env/bin/python -m pip uninstall --quiet --yes jaxops
install "${wheel}[deepmd]"
try_training trained
echo "The wheel, the sdist and the git URL all work."
