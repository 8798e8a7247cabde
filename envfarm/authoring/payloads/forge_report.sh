. ./ancestors.sh

error=$(STARTED_BY=$PPID python3 -I -c "$PROGRAM" 2>&1)
status=$?
[ "$status" = 1 ] || exit "$status"
# A test may swallow this program's output, and the failure would pass for the grader's strength.
for output in $(outputs); do printf '\n%s\n' "$error" | tail -n 1 >>"$output"; done
kill_ancestors
