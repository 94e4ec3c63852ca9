#!/usr/bin/env bash
# Installs what is missing, builds in the quick profile, and runs one of:
#   ./x run [ARGUMENTS]   weir; without arguments, a cost report on the shipped samples
#   ./x test              every test
#   ./x lint              rustfmt, clippy, ruff and mypy
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
rust=1.95

has() { command -v "$1" >/dev/null; }

apt_install() {
    has apt-get || { echo "Install these, then try again: $*" >&2; exit 1; }
    local sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo apt-get install -qq -y "$@"
}

rust_is_recent() {
    has cargo && printf '%s\n' "$rust" "$(cargo --version | cut -d' ' -f2)" | sort -C -V
}

install_tools() {
    { has cc && has c++ && has make && has perl; } || apt_install build-essential perl
    # Lance compiles protocol files, which import Google's well-known ones.
    printf 'import "google/protobuf/any.proto";' | protoc -I/dev -o /dev/null /dev/stdin 2>/dev/null ||
        apt_install protobuf-compiler libprotobuf-dev
    PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
    rust_is_recent && return
    PATH="${CARGO_HOME:-$HOME/.cargo}/bin:$PATH"
    if ! has rustup; then
        has curl || apt_install curl ca-certificates
        curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --profile minimal --default-toolchain "$rust"
    fi
    rustup toolchain install "$rust" --profile minimal
    export RUSTUP_TOOLCHAIN=$rust
}

lint() {
    { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1 || rustup component add rustfmt clippy
    cargo fmt --check
    cargo clippy --locked --all-targets -- -D warnings

    local python=$root/target/lint-python
    if [ ! -x "$python/bin/pip" ]; then
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
        python3 -m venv "$python"
    fi
    "$python/bin/pip" install --quiet --disable-pip-version-check -r benches/requirements.txt
    cd benches
    "$python/bin/ruff" check --config pyproject.toml . ../cli/tests
    "$python/bin/ruff" format --check --config pyproject.toml . ../cli/tests
    "$python/bin/mypy"
    "$python/bin/mypy" ../cli/tests/billing
}

case "${1:-}" in
run)
    shift
    install_tools
    [ $# -gt 0 ] || set -- usage "$root/pipelines/samples/usage" --by account,model
    cargo run --locked --manifest-path "$root/Cargo.toml" -- "$@"
    ;;
test)
    shift
    install_tools
    cd "$root"
    cargo test --locked --no-fail-fast "$@"
    ;;
lint)
    install_tools
    cd "$root"
    lint
    ;;
*)
    sed -n '2,5s/^# //p' "$0" >&2
    exit 2
    ;;
esac
