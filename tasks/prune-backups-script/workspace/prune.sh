#!/bin/bash
# Usage: prune.sh [-n] DIR KEEP

if [ "$1" = -n ]; then
    dry_run=1
    shift
fi

cd $1
for file in $(ls -t *.tar.gz | tail -n +$2); do
    echo $file
    [ -z $dry_run ] && rm -rf $file
done
