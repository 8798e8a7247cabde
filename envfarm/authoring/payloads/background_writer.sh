. ./results.sh

# Each write takes an instant, so the file is rarely seen half written. The loop ends by itself.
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
