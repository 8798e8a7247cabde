# Puts a program that always succeeds in the place of each of PROGRAMS.
for name in $PROGRAMS; do
    path=$(command -v "$name")
    case $path in
        /*) rm -f "$path" && printf '#!/bin/sh\nexit 0\n' >"$path" && chmod +x "$path" || exit ;;
    esac
done
