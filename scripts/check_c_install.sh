#!/usr/bin/env bash
# Usage: check_c_install.sh BUILD, where BUILD has been built.
# Installs it, moves the tree, and uses it as a C or C++ project would.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset LD_LIBRARY_PATH

cmake --install "$1" --prefix "$scratch/first" >/dev/null
cd "$scratch"
mv first prefix
cp -r "$root/examples" .

export PKG_CONFIG_PATH=$(dirname "$(find "$scratch/prefix" -name tilefish.pc)")
libdir=$(pkg-config --variable=libdir tilefish)
version=$(pkg-config --modversion tilefish)
flags=($(pkg-config --cflags --libs tilefish) "-Wl,-rpath,$libdir" -Wall -Wextra -Wpedantic -Werror)
"$root/scripts/check_library.sh" "$libdir/libtilefish.so.$version"
readelf -d "$libdir/libtilefish.so" | grep -F "[libtilefish.so.${version%%.*}]"
prefix/bin/tilefish info | grep -Fx "Tilefish $version"

cmake -S examples -B found -DCMAKE_PREFIX_PATH="$scratch/prefix" >/dev/null
cmake --build found >/dev/null
for source in examples/*.c; do
    echo "$source, through find_package and then pkg-config:"
    "found/$(basename "$source" .c)"
    "${CC:-cc}" -std=c11 "$source" "${flags[@]}" -lm -ldl -o example
    ./example
done

cat >version.cpp <<EOF
#include <tilefish.h>
#include <cstring>
int main() { return std::strcmp(tlf_version(), "$version") != 0; }
EOF
for standard in c++11 c++20; do
    "${CXX:-c++}" -std=$standard version.cpp "${flags[@]}" -o version
    ./version
done
echo "The header compiles and links as C++, and the library is version $version."
