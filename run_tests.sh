#!/usr/bin/env bash
# Run the tests, in an environment under build/ that is made on first use. Arguments go to pytest.
# `--setup-only` makes the environment and stops.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"

unset PYTHONDONTWRITEBYTECODE # or each of the tests' many processes would compile its imports again
venv=build/test-venv
if ! cmp -s pyproject.toml "$venv/installed.toml"; then
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --no-compile --editable '.[dev]'
    cp pyproject.toml "$venv/installed.toml"
fi
[[ ${1:-} == --setup-only ]] || exec "$venv/bin/python" -m pytest -n 2 --dist worksteal "$@"
