# Sourced by every script here, so that each also runs alone: `bash .ci/fetch && bash .ci/ptx`.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

root=$PWD
tools=${XDG_CACHE_HOME:-$HOME/.cache}/gpuferry-ci
stubs=$tools/stub/targets/x86_64-linux/lib/stubs
oldest_rust=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
export CARGO_INCREMENTAL=0
built=$CARGO_TARGET_DIR/debug

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

fail() {
    echo "error: $*" >&2
    exit 1
}

# expect STATUS PATTERN COMMAND...: the command ends with that status and prints a matching line.
expect() {
    local wanted=$1 pattern=$2 status=0 said
    shift 2
    said=$("$@" 2>&1) || status=$?
    echo "$said"
    [[ $status == "$wanted" ]] || fail "status $status, not $wanted, from: $*"
    grep -Eq -- "$pattern" <<<"$said" || fail "nothing matches '$pattern' from: $*"
}

# Puts the command, the examples and the stand-in under $built. Any other selection of packages
# would unify features differently, and so compile again what the tests have already compiled.
build_as_the_tests_do() {
    cargo test --workspace --no-run --quiet
}

# on_standin COMMAND...: runs it with the stand-in as libcuda and NVML, and not as NCCL.
on_standin() {
    mkdir -p "$scratch/standin"
    for name in libcuda.so.1 libnvidia-ml.so.1; do
        ln -sf "$built/deps/libgpuferry_standin.so" "$scratch/standin/$name"
    done
    LD_LIBRARY_PATH=$scratch/standin GPUFERRY_STANDIN_MACHINE=dual-socket-8x3090 "$@"
}
