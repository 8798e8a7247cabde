#!/bin/bash
# Usage: prune.sh [-n] DIR KEEP
set -euo pipefail
shopt -s nullglob dotglob
LC_ALL=C

dry_run=false
if [[ ${1-} == -n ]]; then
    dry_run=true
    shift
fi

if [[ $# -ne 2 || ! -d $1 || ! $2 =~ ^0*([1-9][0-9]*)$ ]]; then
    echo "usage: prune.sh [-n] DIR KEEP" >&2
    exit 2
fi
keep=${BASH_REMATCH[1]}
cd -- "$1"

# Globs expand in order, so walking backwards meets each name's newest backup first.
files=(*.tar.gz)
declare -A seen
for ((i = ${#files[@]} - 1; i >= 0; i--)); do
    file=${files[i]}
    [[ -f $file && ! -L $file && $file =~ ^(.+)-[0-9]{4}-[0-9]{2}-[0-9]{2}\.tar\.gz$ ]] || continue
    name=${BASH_REMATCH[1]}
    count=${seen[$name]:-0}
    seen[$name]=$((count + 1))
    if ((count >= keep)); then
        $dry_run || rm -- "$file"
        printf '%s\n' "$file"
    fi
done
