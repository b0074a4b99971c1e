# Sourced from the repository's root. It installs the pinned frameworks and our Python package in `$venv`.
# LAYERDIFF names a built program; without it, one is built.
# LLAMA_PREFIX names an installed llama.cpp; without it, micromamba installs one, or else it stays unset.

# uv installs no bytecode. If Python may not keep any, each process that imports transformers compiles for 8 seconds.
unset PYTHONDONTWRITEBYTECODE

# The frameworks take 6 GB, so they are kept outside the checkout for as long as the pins stay the same.
pins=$(cat harness/recorders/requirements.txt fixtures/scripts/requirements.txt | cksum | cut -d' ' -f1)
venv=${XDG_CACHE_HOME:-$HOME/.cache}/layerdiff/recorders-$pins
if [[ ! -e $venv/complete ]]; then
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet uv==0.14.0
    "$venv/bin/uv" pip install --quiet --system-certs --python "$venv" -r harness/recorders/requirements.txt
    touch "$venv/complete"
fi
# The tests import the installed package, so that a file missing from it shows.
"$venv/bin/uv" pip install --quiet --system-certs --python "$venv" --no-deps --reinstall harness/recorders/python

if [[ -z ${LLAMA_PREFIX:-} ]] && command -v micromamba >/dev/null; then
    build=9222
    export LLAMA_PREFIX=${XDG_CACHE_HOME:-$HOME/.cache}/layerdiff/llama.cpp-$build
    if [[ ! -e $LLAMA_PREFIX/complete ]]; then
        rm -rf "$LLAMA_PREFIX"
        micromamba create --quiet --yes --prefix "$LLAMA_PREFIX" --channel conda-forge "llama.cpp=$build=cpu*"
        touch "$LLAMA_PREFIX/complete"
    fi
fi

if [[ -z ${LAYERDIFF:-} ]]; then
    # This builds the program with the features that ci/test gave its dependencies, so nothing is built twice.
    cargo test --locked --no-run --quiet
    export LAYERDIFF=${CARGO_TARGET_DIR:-$PWD/target}/debug/layerdiff
fi
