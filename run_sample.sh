#!/usr/bin/env bash
# Build the typed ES functions, then build, dump and run the tensor-parallel sample with one process per device.
# It needs bash and Python 3.11 or newer, and calls no other program that it does not install itself.
set -euo pipefail

USAGE="Usage: bash run_sample.sh [OPTIONS]

  -t, --target TARGET   sample_and_run_python (the default, and the only one)
  --rank-table FILE     the ranks and their devices; default: RANK_TABLE_FILE, else rank_table/a2/rank_table_2p.json
  --backend cpu|ascend  default: GE_BUILDER_BACKEND, else ascend on an A2 and cpu with no NPU
  -h, --help            show this text

Dumps land in the current directory. Whatever is missing is installed under build/. PYTHON names the interpreter."

info() { printf '[Info] %s\n' "$1"; }
fail() { printf '[Error] %s\n' "$1" >&2; exit "${2:-1}"; }
misuse() { fail "$1"$'\n\n'"$USAGE" 2; }

parse_options() {
  target=sample_and_run_python table=${RANK_TABLE_FILE:-} backend=
  while (($#)); do
    case $1 in
      --target=* | --rank-table=* | --backend=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    esac
    case $1 in
      -h | --help) printf '%s\n' "$USAGE"; exit 0 ;;
      -t | --target) target=${2:-} ;;
      --rank-table) table=${2:-} ;;
      --backend) backend=${2:-} ;;
      *) misuse "unknown option: $1" ;;
    esac
    [[ -n ${2:-} ]] || misuse "$1 needs a value"
    shift 2
  done
  [[ $target == sample_and_run_python ]] || misuse "unknown target: $target"
  [[ $backend =~ ^(cpu|ascend|)$ ]] || misuse "unknown back end: $backend"
}

find_python() {
  for python in "${PYTHON:-python3}" python python3.{11..15}; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
    [[ -z ${PYTHON:-} ]] || fail "PYTHON is $PYTHON, which is not Python 3.11 or newer"
  done
  fail "Python 3.11 or newer is not on PATH; install it, or name it in PYTHON"
}

# Runs Python with this checkout's package, whatever is installed and whatever the current directory holds.
checkout_python() { PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} "$python" -P "$@"; }

# This part of the package needs no dependency, so a machine that can't run the sample is told before any install.
detect_platform() {
  local found
  found=$(checkout_python -c '
import sys
from ge_builder.error import GeError
from ge_builder.executor import choice

try:
    chips, backend = choice.chips(), sys.argv[1] or choice.requested_backend()
    implied = choice.CPU if backend == choice.CPU else choice.backend_for(chips)
    backend = choice.choose_backend(backend or implied)
except GeError as error:
    sys.exit(f"[Error] {error}")
print(backend, f"{len(chips)} x {chips[0]}" if chips else "no Ascend NPU found", choice.cann_folder() or "", sep="\t")
' "$backend")
  IFS=$'\t' read -r backend platform cann_folder <<<"$found"
  if [[ $backend == cpu ]]; then where="on the CPU"; else where="on the NPU through CANN"; fi
  info "platform: $platform; the sample runs $where ($backend back end)"
}

# Two runs in one checkout take turns at build/.
lock_build_folder() {
  "$python" -c 'import os, sys; os.makedirs(sys.argv[1], exist_ok=True)' "$build" 2>/dev/null && [[ -w $build ]] ||
    fail "can't write to $build"
  exec 9>"$build/.lock"
  "$python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX | fcntl.LOCK_NB)' 2>/dev/null && return
  info "waiting for another run, which is using $build"
  "$python" -c 'import fcntl, signal; signal.alarm(1800); fcntl.flock(9, fcntl.LOCK_EX)' ||
    fail "another run has held $build for 30 minutes"
}

has_package() { "$1" -P -c 'import importlib.metadata as m; m.version("ge-builder")' 2>/dev/null; }

has_cmake() {
  [[ $(cmake --version 2>/dev/null) =~ ([0-9]+)\.([0-9]+) ]] && ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 316)) &&
    { type -P ninja || type -P make; } >/dev/null
}

install() {
  info "installing $1 into $venv"
  "$python" -c 'import os, sys; os.mkdir(sys.argv[1])' "$unfinished"
  if ! "$venv/bin/python" -m pip --version &>/dev/null; then
    "$python" -m venv --clear "$venv" ||
      fail "can't make a virtual environment; on Debian and Ubuntu, install the package python3-venv"
  fi
  # What only PYTHONPATH provides would count as installed, and be missing on a later run.
  PYTHONPATH='' "$venv/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check "${@:2}" ||
    fail "pip could not install $1; check the network or your pip configuration, and run this again"
  remove "$unfinished"
}

# Replaces the .pth file that pip wrote with one in ASCII: Python reads these in the locale's encoding, and under
# LC_ALL=C can't even start if one holds a Chinese path.
add_to_venv_path() {
  "$python" -c '
import os, pathlib, sys
folders = [os.fsencode(folder) for folder in sys.argv[2:] if folder]
for packages in pathlib.Path(sys.argv[1]).glob("lib/*/site-packages"):
    for file in packages.glob("*ge_builder.pth"):
        file.unlink()
    (packages / "run_sample.pth").write_text(f"import os, sys; sys.path += map(os.fsdecode, {folders})")
' "$venv" "$@"
}

set_up_environment() {
  local venv=$build/venv unfinished=$build/.installing
  # pip takes a package that it was stopped in the middle of for installed.
  [[ ! -e $unfinished ]] || { remove "$venv"; remove "$unfinished"; }
  if ! has_package "$python"; then
    if [[ $root/pyproject.toml -nt $venv/installed ]] || ! has_package "$venv/bin/python"; then
      install "ge_builder and its dependencies" --editable "$root"
      : >"$venv/installed"
    fi
    # CANN may be installed in the first interpreter's own site-packages, which the new one does not see.
    add_to_venv_path "$root" "$cann_folder"
    python=$venv/bin/python
  fi
  if ! has_cmake; then
    PATH=$venv/bin:$PATH
    has_cmake || install "CMake and Ninja" --force-reinstall cmake ninja
    hash -r
  fi
}

build_es_all() {
  local generator="Unix Makefiles" interpreter log
  type -P ninja >/dev/null && generator=Ninja
  interpreter=$("$python" -c 'import sys; print(sys.executable)')
  info "building the CMake target build_es_all"
  # A cache from another generator, or from before the checkout moved, would stop CMake.
  remove "$build/sample"
  log=$(cmake -S "$root" -B "$build/sample" -G "$generator" "-DPython3_EXECUTABLE=$interpreter" 2>&1) ||
    fail "CMake could not configure the project:"$'\n'"$log"
  cmake --build "$build/sample" --target build_es_all || fail "the target build_es_all failed"
}

remove() { "$python" -c 'import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True)' "$1"; }

run_sample() {
  local logs=$build/logs/$$ status=0 log line dump=
  info "rank table: $table"
  # In the background, so that a signal to this script is passed on at once.
  PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} "$python" -P -m ge_builder run --backend "$backend" \
    --rank-table "$table" --log-dir "$logs" "$root/samples/hcom_tp/make_pfa_hcom_graph.py" &
  launcher=$!
  trap 'stop 130' INT
  trap 'stop 143' TERM HUP
  wait "$launcher" || status=$?
  trap - INT TERM HUP
  ((status == 0)) || fail "the sample failed with status $status" "$status"
  for log in "$logs"/rank_*.log; do
    while IFS= read -r line; do
      [[ -z $dump && $line == "dumped "* ]] && dump=${line#dumped }
    done <"$log"
  done
  remove "$logs"
  [[ -f $dump ]] || fail "the sample ran, but left no ge_onnx_*.pbtxt"
  printf '[Success] sample 执行成功 (%s). Open this dump in Netron: %s\n' "$where" "${dump#"$PWD"/}"
}

stop() {
  kill "$launcher" 2>/dev/null || true
  wait "$launcher" || true
  exit "$1"
}

parse_options "$@"
find_python
root=$("$python" -c 'import os, sys; print(os.path.dirname(os.path.realpath(sys.argv[1])))' "${BASH_SOURCE[0]}")
build=$root/build
table=${table:-$root/rank_table/a2/rank_table_2p.json}
[[ -e $table ]] || fail "the rank table $table does not exist"
info "target: $target"
detect_platform
lock_build_folder
set_up_environment
build_es_all
exec 9>&-
run_sample
