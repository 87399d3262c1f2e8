#!/bin/sh
# Compiles the fast path's programs into the file named, by default the
# committed fastpath.o. Needs clang, llvm-strip and libbpf's headers.
set -eu
export LC_ALL=C
cd "$(dirname "$0")"
out=${1:-fastpath.o}
hash=$(cat build.sh ./*.c ./*.h | sha256sum | cut -d' ' -f1)
clang -target bpfel -mcpu=v3 -O2 -g -Wall -Wextra -Werror -fno-strict-aliasing \
	-fdebug-compilation-dir=. -I"/usr/include/$(uname -m)-linux-gnu" \
	-DSOURCE_HASH="\"$hash $(clang -dumpversion)\"" -c fastpath.c -o "$out"
llvm-strip -g "$out"
