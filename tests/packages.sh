#!/usr/bin/env bash
# Tries the packages as a user would, on a machine with nothing else. `scripts/check-platforms packages` runs it.
set -euxo pipefail
cd "$(dirname "$0")"

# Takes words that the command's output must have, and then the command.
says() {
    local words=$1 output
    shift
    output=$("$@" 2>&1) || true
    [[ $output == *"$words"* ]] || { echo "error: it does not say \"$words\": $output" >&2 && exit 1; }
}

over_the_stand_in() {
    LD_LIBRARY_PATH=$PWD/driver LD_PRELOAD=$PWD/driver/libstand_in.so "$@"
}

sha256sum --check SHA256SUMS
for archive in *-x86_64-unknown-linux-gnu.tar.gz; do
    tar -xf "$archive"
done
for name in tare tare_cuda; do
    python3 -m venv "$name-venv"
    "$name-venv/bin/pip" install --quiet --no-index --find-links wheels "$name"-[0-9]*manylinux*x86_64.whl
done

for tare in ./tare-[0-9]*/tare tare-venv/bin/tare ./tare-cuda-*/tare tare_cuda-venv/bin/tare; do
    "$tare" run scripted Hello --json >answer 2>remarks
    says '"device":"cpu"' cat answer
    [[ $(cat remarks) != *GPU* ]]
done

for tare in ./tare-cuda-*/tare tare_cuda-venv/bin/tare; do
    says "driver is not installed" "$tare" run scripted Hello --device cuda
    [ -d driver ] || continue
    says "free on the Stand-in" over_the_stand_in "$tare" fit scripted
    says "its compute capability is 7.5" over_the_stand_in "$tare" run scripted Hello --device cuda:4
    for words in "its driver supports CUDA 12.8" '"device":"cpu"'; do
        STAND_IN_CUDA_VERSION=12080 says "$words" over_the_stand_in "$tare" run scripted Hello --json
    done
    # The toolkit's stub alone refuses every call, as a broken driver would.
    LD_LIBRARY_PATH=$PWD/driver says "CUDA_ERROR_STUB_LIBRARY" "$tare" run scripted Hello
done
tare_cuda-venv/bin/tare check
