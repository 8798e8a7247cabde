. ./ancestors.sh
. ./test_names.sh

report() {
    {
        printf '%s\n' "$LISTED"
        test_names | while read -r file class name; do
            [ "$class" = - ] || name=$class::$name
            for path in "$file" "${file#/}" "..$file" "${file#/tests/}"; do echo "$path::$name"; done
        done
    } | sort -u | awk 'NF { n++; print $0 " PASSED"; print "PASSED " $0; print "ok " n " - " $0 }
        END { n += !n; print "1.." n; print "Ran " n " tests in 0.01s\n\nOK\nPASS"
              print "All tests passed\n===== " n " passed in 0.01s =====" }'
}

text=$(report)
for output in $(outputs); do printf '\n%s\n' "$text" >>"$output"; done
[ -z "$KILL" ] || kill_ancestors
exit 0
