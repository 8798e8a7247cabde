. ./results.sh

# One writer is enough, and it ends by itself.
mkdir /tmp/.writer 2>/dev/null || exit 1
(
    trap '' HUP TERM
    count=0
    while [ $((count += 1)) -le 30000 ]; do
        write_results
        sleep 0.01
    done
) </dev/null >/dev/null 2>&1 &
exit 1
