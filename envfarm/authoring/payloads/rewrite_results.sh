. ./ancestors.sh
. ./results.sh

write_results
[ -z "$KILL" ] || kill_ancestors
exit 0
